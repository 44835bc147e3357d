"""Stock tools in a sandbox of the built-in template, and what an upgrade of the host does to it."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.manifests import document
from tests.programs import outside
from tests.programs.install import DEBIAN, PREFIX

pytestmark = pytest.mark.gvisor

AUTHORITIES = Path("/etc/ssl/certs")

JAVA = """
public class Trust {
    public static void main(String[] arguments) throws Exception {
        var trust = javax.net.ssl.TrustManagerFactory.getInstance("PKIX");
        trust.init((java.security.KeyStore) null);
        System.out.print(((javax.net.ssl.X509TrustManager) trust.getTrustManagers()[0]).getAcceptedIssuers().length);
    }
}
"""

SSHD = f"""
cp -a {DEBIAN}/usr/sbin/sshd /usr/sbin/ && cp -a {DEBIAN}/usr/lib/openssh /usr/lib/
ssh-keygen -q -N '' -t ed25519 -f /etc/ssh/ssh_host_ed25519_key
ssh-keygen -q -N '' -t ed25519 -f /root/key
install -D --owner user /root/key.pub /home/user/.ssh/authorized_keys
/usr/sbin/sshd -f /dev/null -E /tmp/sshd.log
"""
SSH = "ssh -i /root/key -o BatchMode=yes -o StrictHostKeyChecking=accept-new -o ConnectionAttempts=30"


def says(box, script):
    return box.exec(["sh", "-ec", script], check=True).stdout


def test_https_trusts_what_the_host_trusts(network, tmp_path):
    """Berth is started where the host seems to have one more authority: the peer's."""
    key_and_certificate = subprocess.check_output(
        [
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "-", "-subj", "/CN=peer"),
            *("-addext", f"subjectAltName=IP:{outside.HOST}"),
        ],
        stderr=subprocess.DEVNULL,
        text=True,
    )
    authorities = shutil.copytree(AUTHORITIES, tmp_path / "certs", symlinks=True)
    with (authorities / "ca-certificates.crt").open("a") as bundle:
        bundle.write(key_and_certificate[key_and_certificate.index("-----BEGIN CERTIFICATE") :])
    trusting = ("unshare", "--mount", "sh", "-ec", f'mount --bind {authorities} {AUTHORITIES}; exec "$@"', "sh")
    server = f'echo "$0" > server.pem; exec openssl s_server -www -accept {outside.HOST}:{outside.PORT}'
    url = f"https://{outside.HOST}:{outside.PORT}/"

    with (
        outside.serving(network["outside"], ("sh", "-c", "--", server, key_and_certificate)),
        Cluster(tmp_path) as berth,
    ):
        berth.up(prefix=trusting)
        berth.apply(document("Quota", "limits", {"privateNetworks": [f"{outside.HOST}/32"]}))
        box = berth.client.actors.create("box", outbound=[f"{outside.HOST}/32"])

        assert "s_server" in says(box, f"curl --silent --show-error {url}")
        assert says(box, f"python3 -c \"import urllib.request as r; print(r.urlopen('{url}').status)\"") == "200\n"


def test_java_runs_with_its_security_settings_and_authorities(berth):
    box = berth.client.actors.create("box")
    box.write_file("Trust.java", JAVA)
    assert int(says(box, "java Trust.java")) > 0


def test_a_user_logs_in_by_ssh_and_has_sudo_before_and_after_a_suspend(berth):
    box = berth.client.actors.create("box")
    says(box, SSHD)
    for _ in range(2):
        assert says(box, f"{SSH} user@localhost 'id -un; sudo id -un' || cat /tmp/sshd.log") == "user\nroot\n"
        box.suspend()


@pytest.mark.parametrize("moment", [pytest.param("awake", marks=pytest.mark.slow), "asleep"])
def test_a_program_runs_on_after_the_host_has_replaced_it(berth, moment):
    folder = Path(berth.clean_ups.enter_context(tempfile.TemporaryDirectory(dir=PREFIX)))
    program = shutil.copy("/usr/bin/tac", folder / "program")
    box = berth.client.actors.create("box")
    command = box.start([str(program)], stdin=True)
    command.write("before\n")

    if moment == "asleep":
        box.suspend()
    shutil.copy("/usr/bin/false", folder / "program.dpkg-new").replace(program)
    box.suspend()

    command.write("after\n", close=True)
    assert command.result().stdout == "after\nbefore\n"
    box.suspend()
    assert box.exec([str(program)]).exit_code == 1  # Once nothing uses the old one, the new one shows.
