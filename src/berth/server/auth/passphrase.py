"""The passphrase that keeps the cluster's keys from whoever has its database or a backup."""

from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

PASSPHRASE_VARIABLE = "BERTH_KEY_PASSPHRASE"
SALT_BYTES = 16


def derive_key(passphrase: bytes, salt: bytes) -> bytes:
    """It blocks for a fifth of a second, and takes 64 MiB."""
    return Scrypt(salt, length=32, n=2**16, r=8, p=1).derive(passphrase)
