// `node real_clients.cjs CLIENT TASK QUESTION` prints what that client made of the server's reply.
// The base URLs come from the environment, and the packages from NODE_PATH.
const { z } = require("zod");

const [client, task, question] = process.argv.slice(2);
const model = "local";
const name = "lookup_stock";
const description = "Look up how many items of a product are in stock.";
const Arguments = z.object({ sku: z.string() });
const Capital = z.object({ city: z.string() });
const asked = [];
const lookUp = ({ sku }) => (asked.push(sku), JSON.stringify({ in_stock: 12 }));

function openai() {
  const { OpenAI } = require("openai");
  return { api: new OpenAI(), ...require("openai/helpers/zod") };
}

function vercel(provider) {
  const { streamText, tool, stepCountIs, Output } = require("ai");
  const run = (options) =>
    streamText({
      model: provider(),
      prompt: question,
      onError: () => (process.exitCode = 1),
      ...options,
    });
  const tools = { [name]: tool({ description, inputSchema: Arguments, execute: lookUp }) };
  return {
    tools: () => run({ tools, stopWhen: stepCountIs(3) }).text,
    structured: () => run({ output: Output.object({ schema: Capital }) }).output,
  };
}

const clients = {
  "openai chat"() {
    const { api, zodFunction, zodResponseFormat } = openai();
    const messages = [{ role: "user", content: question }];
    const tools = [zodFunction({ name, description, parameters: Arguments, function: lookUp })];
    const response_format = zodResponseFormat(Capital, "capital");
    const { completions } = api.chat;
    return {
      tools: () => completions.runTools({ model, messages, tools, stream: true }).finalContent(),
      structured: async () =>
        (await completions.stream({ model, messages, response_format }).finalMessage()).parsed,
    };
  },
  "openai responses"() {
    const { api, zodResponsesFunction, zodTextFormat } = openai();
    const run = (options) =>
      api.responses.stream({ model, input: question, ...options }).finalResponse();
    const tools = [zodResponsesFunction({ name, description, parameters: Arguments })];
    return {
      async tools() {
        const first = await run({ tools });
        const { call_id, parsed_arguments } = first.output.at(-1);
        const input = [{ type: "function_call_output", call_id, output: lookUp(parsed_arguments) }];
        const last = await run({ tools, input, previous_response_id: first.id });
        return last.output[0].content[0].text;
      },
      structured: async () =>
        (await run({ text: { format: zodTextFormat(Capital, "capital") } })).output_parsed,
    };
  },
  "ai openai": () => vercel(() => require("@ai-sdk/openai").openai(model)),
  "ai anthropic": () => vercel(() => require("@ai-sdk/anthropic").anthropic(model)),
};

Promise.resolve(clients[client]()[task]()).then((answer) =>
  console.log(JSON.stringify({ asked, answer })),
);
