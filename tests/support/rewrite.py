"""A changed copy of a GGUF file, read and written by the gguf package alone."""

import gguf
import numpy as np

KINDS = {bool: "BOOL", int: "UINT32", float: "FLOAT32", str: "STRING"}


def rewrite(source, target, metadata=None, tensors=None):
    """A value of None removes the entry. A tensor is a float array, or (bytes, type)."""
    reader, metadata = gguf.GGUFReader(source), dict(metadata or {})
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(target, metadata.pop("general.architecture", architecture))
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in (*metadata, "general.architecture"):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in metadata.items():
        if isinstance(value, list):
            writer.add_array(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType[KINDS[type(value)]])
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, value in (stored | (tensors or {})).items():
        if isinstance(value, tuple):
            writer.add_tensor(name, value[0], raw_dtype=value[1])
        elif value is not None:
            writer.add_tensor(name, np.asarray(value, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
