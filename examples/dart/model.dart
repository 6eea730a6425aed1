// The few C functions that the examples use, through dart:ffi alone.

import 'dart:convert';
import 'dart:ffi';
import 'dart:io';

typedef Llm = Pointer<Void>;
typedef Text = Pointer<Uint8>;
typedef Number = Pointer<Uint32>;

const _names = {'windows': 'ailia_llm.dll', 'macos': 'libailia_llm.dylib'};
final _ailia = DynamicLibrary.open(_names[Platform.operatingSystem] ?? 'libailia_llm.so');
final _libc = Platform.isWindows ? DynamicLibrary.open('ucrtbase.dll') : DynamicLibrary.process();
final _calloc = _libc.lookupFunction<Text Function(Size, Size), Text Function(int, int)>('calloc');
final _free = _libc.lookupFunction<Void Function(Text), void Function(Text)>('free');
final _strlen = _libc.lookupFunction<Size Function(Text), int Function(Text)>('strlen');

final _create = _ailia.lookupFunction<Int32 Function(Pointer<Llm>), int Function(Pointer<Llm>)>('ailiaLLMCreate');
final _destroy = _ailia.lookupFunction<Void Function(Llm), void Function(Llm)>('ailiaLLMDestroy');
final _errorDetail = _ailia.lookupFunction<Text Function(Llm), Text Function(Llm)>('ailiaLLMGetErrorDetail');
final _setSampling = _ailia.lookupFunction<Int32 Function(Llm, Uint32, Float, Float, Uint32),
    int Function(Llm, int, double, double, int)>('ailiaLLMSetSamplingParams');

// The others have one of three shapes.
int Function(Llm, Text) _withText(String name) =>
    _ailia.lookupFunction<Int32 Function(Llm, Text), int Function(Llm, Text)>('ailiaLLM$name');
int Function(Llm, Text, int) _withTextAndSize(String name) =>
    _ailia.lookupFunction<Int32 Function(Llm, Text, Uint32), int Function(Llm, Text, int)>('ailiaLLM$name');
int Function(Llm, Number) _withNumber(String name) =>
    _ailia.lookupFunction<Int32 Function(Llm, Number), int Function(Llm, Number)>('ailiaLLM$name');

T _withMemory<T>(int size, T Function(Text) use) {
  final memory = _calloc(size, 1);
  try {
    return use(memory);
  } finally {
    _free(memory);
  }
}

int _withUtf8(String text, int Function(Text) use) {
  final bytes = utf8.encode(text);
  return _withMemory(bytes.length + 1, (memory) {
    memory.asTypedList(bytes.length).setAll(0, bytes);
    return use(memory);
  });
}

class Failure implements Exception {
  final String detail;
  final int status;
  Failure(this.detail, this.status);

  @override
  String toString() => '$detail (status $status)';
}

/// One handle with an open model, which decodes greedily.
class Model {
  Llm _handle = nullptr;

  Model(String path) {
    _withMemory(sizeOf<Llm>(), (memory) {
      _check(_create(memory.cast()));
      _handle = memory.cast<Llm>().value;
    });
    _check(_withUtf8(path, (text) => _withTextAndSize('OpenModelFileA')(_handle, text, 4096)));
    _check(_setSampling(_handle, 40, 0.9, 0, 1234));
  }

  void openProjector(String path) => _pass('OpenMultimodalProjectorFileA', path);
  void setTools(List<Object> tools) => _pass('SetTools', jsonEncode(tools));
  void close() => _destroy(_handle);

  /// The reply to `history`, of at most 256 tokens, as a message that can be appended to it.
  Map<String, dynamic> ask(List<Object> history) {
    _pass('SetPromptJson', jsonEncode(history));
    for (var count = 0; count < 256 && _number('Generate') == 0; ++count) {}
    final size = _number('GetResponseJsonSize');
    return _withMemory(size, (json) {
      _check(_withTextAndSize('GetResponseJson')(_handle, json, size));
      return jsonDecode(utf8.decode(json.asTypedList(size - 1)));
    });
  }

  void _pass(String name, String value) => _check(_withUtf8(value, (text) => _withText(name)(_handle, text)));

  int _number(String name) => _withMemory(sizeOf<Uint32>(), (memory) {
        _check(_withNumber(name)(_handle, memory.cast()));
        return memory.cast<Uint32>().value;
      });

  void _check(int status) {
    if (status == 0) return;
    final detail = _errorDetail(_handle);
    throw Failure(utf8.decode(detail.asTypedList(_strlen(detail))), status);
  }
}
