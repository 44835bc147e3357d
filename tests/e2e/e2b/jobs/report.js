// A whole job, for E2B's JavaScript clients. It prints what the test expects.

const { Sandbox } = require("@e2b/code-interpreter");

async function main() {
  const first = await Sandbox.create({ metadata: { job: "a report" }, envs: { FACTOR: "7" }, timeoutMs: 100_000 });
  await first.files.write("in/numbers", "1\n2\n3\n");
  await first.runCode("total = sum(map(int, open('in/numbers')))");
  await first.pause();
  const [found] = await Sandbox.list({ query: { metadata: { job: "a report" } } }).nextItems();
  console.log(found.state, await first.isRunning());

  const sandbox = await Sandbox.connect(found.sandboxId);
  const { text } = await sandbox.runCode("import os; total * int(os.environ['FACTOR'])");
  const download = await fetch(await sandbox.downloadUrl("in/numbers"));
  console.log(text, (await download.text()).length, (await sandbox.listCodeContexts())[0].language);
  const failure = await sandbox.commands.run("whoami; exit 3").catch((error) => error);
  console.log(failure.stdout.trim(), failure.exitCode);
  console.log(await sandbox.kill());
}

main();
