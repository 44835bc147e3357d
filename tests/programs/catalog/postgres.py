"""PostgreSQL, with psycopg from outside and psql inside. It calls another PostgreSQL through dblink."""

import psycopg

from tests.programs import outside, websockify
from tests.programs.install import DEBIAN
from tests.programs.program import Program

PATH = f"PATH=$(echo {DEBIAN}/usr/lib/postgresql/*/bin):$PATH"
START = f"""{PATH}
TZ=UTC initdb --no-sync --no-locale --auth=trust --username=postgres data
echo host all all samenet trust >> data/pg_hba.conf
exec postgres -D data -k '' """
LOCAL = "--host=127.0.0.1 --username=postgres"

PEER = f"host={outside.HOST} port={outside.PORT} user=postgres"
KEEP_CALLING = f"""
do $$ begin loop
    begin perform dblink_exec('{PEER}', 'do ''begin perform pg_sleep(86400); end''');
    exception when others then perform pg_sleep(0.1); end;
end loop; end $$"""


class Postgres(Program):
    peer = ("sh", "-ec", START + f"-h {outside.HOST} -p {outside.PORT} -c client_connection_check_interval=100")

    @staticmethod
    def task():
        return {
            "command": ["sh", "-ec", START],
            "user": "nobody",
            "companions": [websockify.companion(5432)],
            "ready": {"exec": ["sh", "-c", f"{PATH} pg_isready {LOCAL}"], "timeout": "30s"},
        }

    async def connect(self, stack):
        port = await websockify.local_port(self, stack)
        address = f"host=127.0.0.1 port={port} user=postgres application_name=client sslmode=disable gssencmode=disable"
        self._connection = await psycopg.AsyncConnection.connect(address, autocommit=True)
        stack.push_async_callback(self._connection.close)

    async def _column(self, query, *values):
        return [value async for (value,) in await self._connection.execute(query, values)]

    async def set_up(self):
        await self._connection.execute("create table entries (place serial primary key, number bigint)")
        await self._connection.execute("create extension dblink")
        # This one session must last through every cycle.
        await self.actor.start(f'{PATH} psql {LOCAL} --command "$QUERY"', env={"QUERY": KEEP_CALLING})

    async def append(self, number):
        await self._connection.execute("insert into entries (number) values (%s)", [number])

    async def entries(self, start):
        return await self._column("select number from entries order by place offset %s", start)

    async def clients(self):
        return len(await self._column("select pid from pg_stat_activity where application_name = 'client'"))

    async def call_out(self):
        return await self._column("select * from dblink(%s, 'select 42') as peer (answer int)", PEER) == [42]
