// Describes an image through dart:ffi, in a worker isolate as a Flutter app would.
//
//   ailia-py exec dart examples/dart/describe.dart MODEL.gguf MMPROJ.gguf examples/shapes.png

import 'dart:io';
import 'dart:isolate';

import 'model.dart';

String describe(String modelPath, String projectorPath, String imagePath) {
  final llm = Model(modelPath);
  try {
    llm.openProjector(projectorPath);
    final parts = [
      {'type': 'image', 'file_path': imagePath},
      {'type': 'text', 'text': 'Describe this image.'},
    ];
    return llm.ask([{'role': 'user', 'content': parts}])['content'];
  } finally {
    llm.close();
  }
}

Future<void> main(List<String> args) async {
  if (args.length != 3) {
    stderr.writeln('usage: describe.dart MODEL.gguf MMPROJ.gguf IMAGE');
    exit(2);
  }
  try {
    print(await Isolate.run(() => describe(args[0], args[1], args[2])));
  } on Failure catch (failure) {
    stderr.writeln(failure);
    exit(1);
  }
}
