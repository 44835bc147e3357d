"""What a Secret must hold for a Route."""

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from berth.model.errors import Invalid
from berth.server.certificates.pairs import from_secret
from tests.certificates import self_signed

HOST = "shop.example.com"
GOOD = self_signed(HOST)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"tls.crt": GOOD["tls.crt"]}, 'no key "tls.key"'),
        (GOOD | {"tls.crt": "text"}, "no certificate in PEM"),
        (GOOD | {"tls.key": "text"}, "no unencrypted key"),
        (GOOD | {"tls.crt": GOOD["tls.crt"] * 50}, "over 16 KiB"),
        (GOOD | {"tls.key": self_signed(HOST)["tls.key"]}, "not the key of the first certificate"),
        (self_signed("example.com", "*.shop.example.com"), f"and not for {HOST}"),
        (self_signed(HOST, days=-1), "valid only from"),
        (self_signed(HOST, key=rsa.generate_private_key(65537, 1024)), "TLS refuses"),
    ],
)
def test_a_secret_that_a_router_could_not_show_is_refused_with_the_cause(data, cause):
    with pytest.raises(Invalid, match=cause):
        from_secret(data, HOST)


def test_a_key_that_was_pasted_beside_the_certificate_is_not_kept_with_it():
    assert from_secret(GOOD | {"tls.crt": GOOD["tls.key"] + GOOD["tls.crt"]}, HOST).chain == GOOD["tls.crt"]
