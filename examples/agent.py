"""What a coding agent does with a sandbox: it tries three fixes at once, each in a fork, and keeps the one that works.

Run `berth up`, and then `python examples/agent.py`. Here the fixes are a list; a model would write them.
"""

import asyncio

import berth

PROGRAM = "def mean(numbers):\n    return {}\n"
CHECK = ["python3", "-B", "-c", "from stats import mean; assert mean([1, 2]) == 1.5"]
FIXES = ["sum(numbers) // len(numbers)", "sum(numbers) / len(numbers)", "max(numbers)"]


async def try_fix(box: berth.AsyncActor, fix: str) -> berth.AsyncActor | None:
    twin = await box.fork(snapshot="broken")
    await twin.write_file("/project/stats.py", PROGRAM.format(fix))
    result = await twin.exec(CHECK, cwd="/project", timeout_s=30)
    print(f"{fix}: {'passes' if result.ok else result.stderr.splitlines()[-1]}")
    if result.ok:
        return twin
    await twin.delete()
    return None


async def main() -> None:
    async with berth.connect_async() as client:
        box = await client.actors.create(template="python", lifetime="1h")
        await box.write_file("/project/stats.py", PROGRAM.format("sum(numbers)"))
        await box.snapshot("broken")

        (fixed,) = filter(None, await asyncio.gather(*(try_fix(box, fix) for fix in FIXES)))
        await box.delete()

        await fixed.suspend()  # From here it takes only disk, until the conversation goes on.
        print(await fixed.read_text("/project/stats.py"), end="")
        await fixed.delete()


if __name__ == "__main__":
    asyncio.run(main())
