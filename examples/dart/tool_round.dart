// One round of tool use, which asks again if memory runs out. With the script it needs no model:
//
//   AILIA_PY_SCRIPT=examples/tool_round.jsonl ailia-py exec dart examples/dart/tool_round.dart MODEL.gguf

import 'dart:convert';
import 'dart:io';

import 'model.dart';

const memoryInsufficient = -5;
const stock = {'DEMO-1': 12};
const lookupStock = {
  'name': 'lookup_stock',
  'description': 'Look up how many items of a product are in stock.',
  'parameters': {
    'type': 'object',
    'properties': {'sku': {'type': 'string'}},
    'required': ['sku'],
  },
};

Map<String, dynamic> ask(Model llm, List<Object> history) {
  try {
    return llm.ask(history);
  } on Failure catch (failure) {
    if (failure.status != memoryInsufficient) rethrow;
    print('Asking again after: $failure');
    return llm.ask(history);
  }
}

void main(List<String> args) {
  if (args.length != 1) {
    stderr.writeln('usage: tool_round.dart MODEL.gguf');
    exit(2);
  }
  try {
    final llm = Model(args[0])..setTools([{'type': 'function', 'function': lookupStock}]);
    final history = <Object>[{'role': 'user', 'content': 'How many DEMO-1 items are in stock?'}];
    var reply = ask(llm, history);
    if (reply.containsKey('tool_calls')) {
      history.add(reply);
      for (final call in reply['tool_calls']) {
        final sku = jsonDecode(call['function']['arguments'])['sku'], count = stock[sku] ?? 0;
        print('lookup_stock($sku) = $count');
        history.add({'role': 'tool', 'tool_call_id': call['id'], 'content': '$count'});
      }
      reply = ask(llm, history);
    }
    print(reply['content']);
    llm.close();
  } on Failure catch (failure) {
    stderr.writeln(failure);
    exit(1);
  }
}
