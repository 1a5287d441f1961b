// Calls the server on the given loopback port, and prints the outcomes as JSON.
import { once } from "node:events";
import { connect } from "node:net";
import rpc from "vscode-jsonrpc/node";

const socket = connect(Number(process.argv[2]), "127.0.0.1");
await once(socket, "connect");
const connection = rpc.createMessageConnection(
  new rpc.StreamMessageReader(socket),
  new rpc.StreamMessageWriter(socket),
);
const started = Promise.withResolvers();
connection.onNotification("started", started.resolve);
connection.onRequest("confirm", ({ question }) => `yes to ${question}`);
connection.listen();

const sendRequest = (...parameters) =>
  connection.sendRequest(...parameters).catch(({ code, data }) => ({ code, data }));

const source = new rpc.CancellationTokenSource();
const cancelled = sendRequest("wait", {}, source.token);
await started.promise;
source.cancel();

const outcomes = {
  cancelled: await cancelled,
  sums: await Promise.all(Array.from({ length: 200 }, (_, x) => sendRequest("add", { x, y: 1 }))),
  scalar: await sendRequest("upper", "é😀x"),
  unknown: await sendRequest("missing"),
  invalid: await sendRequest("add", { x: "1" }),
  refused: await sendRequest("refuse"),
  callback: await sendRequest("ask"),
};
console.log(JSON.stringify(outcomes));
socket.end();
