"""A real Kubernetes control plane on loopback, with RBAC and no machines."""

import json
import os
import secrets
import subprocess
from contextlib import suppress

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from lightkube import Client, KubeConfig

from tests.e2e.harness.waiting import PATIENCE_S, eventually
from tests.servers import free_port, program

CONTROLLERS = "serviceaccount,deployment,replicaset,garbagecollector"


class ControlPlane:
    def __init__(self, folder, stack):
        self.folder, self._stack, self._processes = folder, stack, {}
        folder.mkdir()
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._port, token = free_port(), secrets.token_hex()
        self._launch(
            "etcd",
            *("--data-dir=etcd", "--unsafe-no-fsync", f"--initial-cluster=default={peer}"),
            *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
        )
        form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        (folder / "accounts.key").write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*form))
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self._launch(
            "kube-apiserver",
            *(f"--etcd-servers={store}", "--cert-dir=.", f"--secure-port={self._port}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *("--authorization-mode=RBAC", "--token-auth-file=tokens.csv", "--allow-privileged"),
            *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
            *("--service-account-issuer=https://127.0.0.1", "--service-cluster-ip-range=10.96.0.0/24"),
            # Nothing here would take that taint off again.
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        self._config = self.config_for("admin", token, "default")
        eventually(self._is_ready)
        common = (f"--kubeconfig={self._config}", "--leader-elect=false", "--secure-port=0", "--bind-address=127.0.0.1")
        self._launch("kube-controller-manager", *common, f"--controllers={CONTROLLERS}")
        self._launch("kube-scheduler", *common)
        self.client = Client(KubeConfig.from_file(self._config), namespace="berth", trust_env=False)

    def _launch(self, name, *arguments):
        command = ["setpriv", "--pdeathsig=KILL", program(name), *arguments]
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, cwd=self.folder, env={"PATH": os.defpath}, stdout=log, stderr=log)
        self._processes[name] = self._stack.enter_context(process)
        self._stack.callback(process.kill)

    def _is_ready(self):
        for name, process in self._processes.items():
            assert process.poll() is None, (self.folder / f"{name}.log").read_text()[-3000:]
        if "Serving securely" in (self.folder / "kube-apiserver.log").read_text():
            with suppress(AssertionError):
                return self.kubectl("get", "--raw=/readyz")
        return False

    def config_for(self, user, token, namespace):
        where = {"server": f"https://127.0.0.1:{self._port}", "certificate-authority": f"{self.folder}/apiserver.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": where}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user, "namespace": namespace}}],
            "current-context": "test",
        }
        (path := self.folder / f"{user}.json").write_text(json.dumps(config))
        return path

    def kubectl(self, *arguments, stdin=""):
        command = [program("kubectl"), f"--kubeconfig={self._config}", "--namespace=berth", *map(str, arguments)]
        env = {"PATH": os.defpath, "HOME": str(self.folder)}
        done = subprocess.run(command, input=stdin, env=env, capture_output=True, text=True, timeout=PATIENCE_S)
        assert done.returncode == 0, done.stderr
        return done.stdout
