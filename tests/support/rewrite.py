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


def tensors_of(path):
    """Each tensor as `rewrite` takes it: (array or bytes, type)."""
    return {t.name: (np.array(t.data), t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def fused_qkv(path):
    """The `tensors` for `rewrite` that stack each block's query, key and value rows."""
    stored, changes = tensors_of(path), {}
    for name in stored:
        if ".attn_q." in name:
            parts = [p for role in "qkv" if (p := name.replace("_q.", f"_{role}.")) in stored]
            rows = np.concatenate([stored[part][0] for part in parts])
            changes |= dict.fromkeys(parts) | {
                name.replace("_q.", "_qkv."): (rows, stored[name][1])
            }
    return changes
