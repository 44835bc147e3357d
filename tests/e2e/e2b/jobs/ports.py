"""Code and a port at a sandbox's own HTTPS addresses, for any release of E2B's Python clients."""

import urllib.request

from e2b_code_interpreter import Sandbox

sandbox = Sandbox.create()
context = sandbox.create_code_context()
sandbox.run_code("answer = 6 * 7", context=context)
print(sandbox.run_code("answer", context=context).text, sandbox.get_host(3000).replace(sandbox.sandbox_id, "ID"))

sandbox.files.write("/tmp/site/page", "served")
sandbox.commands.run("python3 -m http.server 3000 -d /tmp/site", background=True)
token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
print(urllib.request.urlopen(urllib.request.Request(f"https://{sandbox.get_host(3000)}/page", headers=token)).read())
sandbox.kill()
