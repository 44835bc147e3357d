"""Giving every server on one database the same authority and sealing key.

The first server puts those of its data folder into the database, and the others copy them into theirs. With a
passphrase they are encrypted there, and the database alone then opens no Secret and signs no certificate.
"""

import os
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from berth.model.data_folder import SEALING_KEY_FILE, TLS_FOLDER
from berth.model.errors import BerthError
from berth.server.auth.authority import Authority
from berth.server.auth.sealing import Sealer
from berth.server.backup.create import fingerprint
from berth.server.backup.file_format import Keys
from berth.store import schema
from berth.store.batch import Batch, encode
from berth.store.store import Store
from berth.system.files import replace_file

PASSPHRASE_VARIABLE = "BERTH_KEY_PASSPHRASE"
FINGERPRINT_ROW = "fingerprint"
"""A restore leaves the keys in one data folder, and says here which they are."""

_ROW = "cluster"
_FILES = (f"{TLS_FOLDER}/ca.pem", SEALING_KEY_FILE)


class _Parcel(msgspec.Struct):
    content: bytes
    salt: bytes = b""
    """Empty if the content is not encrypted."""
    nonce: bytes = b""


async def share_keys(folder: Path, store: Store, passphrase: str) -> None:
    """Afterwards the folder and the database hold the same keys. No key that was there before is overwritten."""
    own = _read(folder)
    if (stored := await store.shared_key(_ROW)) is None:
        if (expected := await store.shared_key(FINGERPRINT_ROW)) and expected != _fingerprint(own):
            raise BerthError(
                f"The database was restored from a backup, whose keys are not in {folder}. "
                "Start first the server in whose data folder `berth restore` ran."
            )
        await Sealer.load(folder / SEALING_KEY_FILE, store)
        Authority(folder)
        stored = await store.shared_key(_ROW, offer=_wrap(_read(folder), passphrase))
    assert stored
    parcel = msgspec.json.decode(stored, type=_Parcel)
    keys = _unwrap(parcel, passphrase)
    if foreign := [str(folder / name) for name in own if own[name] != keys[name]]:
        raise BerthError(
            f"The database is another cluster's than {' and '.join(foreign)}. "
            "Check --database, or give this server an empty data folder."
        )
    (folder / TLS_FOLDER).mkdir(mode=0o700, exist_ok=True)
    for name in set(_FILES) - set(own):
        replace_file(folder / name, keys[name], durable=True)
    if passphrase and not parcel.salt:
        batch = Batch()
        batch.put(schema.shared_keys, _ROW, _wrap(keys, passphrase))
        await store.commit(batch)


def _read(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in _FILES if (folder / name).exists()}


def _fingerprint(keys: dict[str, bytes]) -> str:
    authority, sealing = (keys.get(name, b"") for name in _FILES)
    return fingerprint(Keys(sealing, authority))


def _wrap(keys: dict[str, bytes], passphrase: str) -> str:
    content = msgspec.json.encode(keys)
    if not passphrase:
        return encode(_Parcel(content))
    salt, nonce = os.urandom(16), os.urandom(12)
    return encode(_Parcel(_cipher(passphrase, salt).encrypt(nonce, content, None), salt, nonce))


def _unwrap(parcel: _Parcel, passphrase: str) -> dict[str, bytes]:
    content = parcel.content
    if parcel.salt:
        try:
            content = _cipher(passphrase, parcel.salt).decrypt(parcel.nonce, content, None)
        except InvalidTag:
            cause = "is not the passphrase that they were encrypted with" if passphrase else "is not set"
            raise BerthError(
                f"The cluster's keys are encrypted in the database, and {PASSPHRASE_VARIABLE} {cause}. "
                "Give it the value that it has for the other servers."
            ) from None
    return msgspec.json.decode(content, type=dict[str, bytes])


def _cipher(passphrase: str, salt: bytes) -> AESGCM:
    return AESGCM(Scrypt(salt, length=32, n=2**16, r=8, p=1).derive(os.fsencode(passphrase)))
