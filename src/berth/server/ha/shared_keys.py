"""Giving every server on one database the same authority and sealing key, which the database never sees.

Each server keeps them in its data folder, and the database has their fingerprint. One that lacks them leaves a public
key there, and the leader answers with the keys encrypted to it. That gives nothing to a reader of the database, and
nothing new to a writer, who could add an admin's token and take a backup.

With a passphrase, the database holds a copy that is encrypted with that. A new server then needs the passphrase, and
no leader.
"""

import asyncio
import logging
import os
from contextlib import suppress
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from berth.model.data_folder import SEALING_KEY_FILE, TLS_FOLDER
from berth.model.errors import BerthError, Invalid, Unavailable
from berth.model.timeouts import stretched
from berth.server.auth.authority import Authority
from berth.server.auth.keyring import Keyring
from berth.server.auth.passphrase import PASSPHRASE_VARIABLE, SALT_BYTES, derive_key
from berth.server.backup.file_format import FINGERPRINT_ROW, KEY_FILES, Keys
from berth.store.batch import encode
from berth.store.store import Store
from berth.system.clock import uptime
from berth.system.files import replace_file

log = logging.getLogger(__name__)

ANSWER_TIMEOUT_S = stretched(15.0)
POLL_S = 0.5

_COPY_ROW, _REQUEST_ROWS = "cluster", "request/"

_Files = dict[str, bytes]


class _Envelope(msgspec.Struct):
    content: bytes
    salt: bytes = b""
    """Empty if the content is not encrypted, as release 0.1.0 stored it."""
    nonce: bytes = b""
    sender: bytes = b""
    """In an answer, the leader's half of the key exchange."""


async def share(folder: Path, store: Store, passphrase: str, *, is_new: bool = False) -> None:
    """Afterwards the folder holds the cluster's keys. `is_new` has the passphrase replace an earlier one."""
    if is_new and not passphrase:
        raise Invalid(f"--new-passphrase takes the passphrase from {PASSPHRASE_VARIABLE}, which is not set.")
    secret, rows = os.fsencode(passphrase), await store.shared()
    copy = msgspec.json.decode(rows[_COPY_ROW], type=_Envelope) if _COPY_ROW in rows else None
    copied = copy and _unwrap(copy, secret)
    expected = _fingerprint(copied) if copied else rows.get(FINGERPRINT_ROW)
    if expected is None and copy:
        raise _wrong_passphrase(passphrase)
    expected = await (store.offer_shared(FINGERPRINT_ROW, expected) if expected else _found(folder, store))

    if _fingerprint(keys := _read(folder)) != expected:
        if len(keys) == len(KEY_FILES):
            raise _foreign(folder, list(keys))
        if copy and not (copied and passphrase):
            raise _wrong_passphrase(passphrase) if copy.salt else _only_copy(folder)
        _write(folder, keys := copied or await _ask_leader(store), expected)

    if is_new or (copy and not copy.salt) or (passphrase and not copy):
        await store.scrub_shared(_COPY_ROW, encode(_wrap(keys, secret)) if passphrase else None)
    elif copy and passphrase and not copied:
        log.warning("%s This server has them already, and goes on.", _wrong_passphrase(passphrase))


async def hand_out(folder: Path, store: Store) -> None:
    """As the leader, answer new servers until cancelled."""
    while True:
        with suppress(Unavailable, OSError):
            asking = [name for name, answer in (await store.shared(_REQUEST_ROWS)).items() if not answer]
            if asking and not await store.shared(_COPY_ROW):
                await _answer(asking[0], folder, store)
        await asyncio.sleep(POLL_S)


async def _answer(request: str, folder: Path, store: Store) -> None:
    own = X25519PrivateKey.generate()
    try:
        secret = own.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(request.removeprefix(_REQUEST_ROWS))))
    except ValueError:
        await store.set_shared(request, None)
        return
    answer = await asyncio.to_thread(_wrap, _read(folder), secret)
    answer.sender = own.public_key().public_bytes_raw()
    await store.set_shared(request, encode(answer))
    log.info("A new server has been given the cluster's keys.")


async def _ask_leader(store: Store) -> _Files:
    own, deadline = X25519PrivateKey.generate(), uptime() + ANSWER_TIMEOUT_S
    await store.set_shared(request := _REQUEST_ROWS + own.public_key().public_bytes_raw().hex(), "")
    try:
        while not (body := (await store.shared(request)).get(request)):
            if uptime() > deadline:
                raise Unavailable(
                    "This server lacks the cluster's keys, and no leader has given them. Start first a server that has "
                    "them, such as the one in whose data folder `berth restore` ran, "
                    f"or copy its {' and '.join(KEY_FILES)}."
                )
            await asyncio.sleep(POLL_S / 5)
    finally:
        await store.set_shared(request, None)
    answer = msgspec.json.decode(body, type=_Envelope)
    return _unwrap(answer, own.exchange(X25519PublicKey.from_public_bytes(answer.sender))) or {}


async def _found(folder: Path, store: Store) -> str:
    """The fingerprint of a new cluster's keys: this folder's, unless another server has been quicker."""
    before = _read(folder)
    await Keyring.load(folder / SEALING_KEY_FILE, store)
    Authority(folder)
    offered = _fingerprint(_read(folder))
    if (standing := await store.offer_shared(FINGERPRINT_ROW, offered)) != offered:
        for name in set(KEY_FILES) - set(before):
            (folder / name).unlink()
    return standing


def _read(folder: Path) -> _Files:
    return {name: (folder / name).read_bytes() for name in KEY_FILES if (folder / name).exists()}


def _write(folder: Path, keys: _Files, fingerprint: str) -> None:
    """No key that was there before is overwritten."""
    own = _read(folder)
    if _fingerprint(keys | own) != fingerprint:
        raise _foreign(folder, list(own or KEY_FILES))
    (folder / TLS_FOLDER).mkdir(mode=0o700, exist_ok=True)
    for name in set(KEY_FILES) - set(own):
        replace_file(folder / name, keys[name], durable=True)


def _fingerprint(keys: _Files) -> str:
    return Keys(*(keys.get(name, b"") for name in KEY_FILES)).fingerprint()


def _wrap(keys: _Files, secret: bytes) -> _Envelope:
    salt, nonce = os.urandom(SALT_BYTES), os.urandom(12)
    return _Envelope(AESGCM(derive_key(secret, salt)).encrypt(nonce, msgspec.json.encode(keys), None), salt, nonce)


def _unwrap(envelope: _Envelope, secret: bytes) -> _Files | None:
    content = envelope.content
    if envelope.salt:
        try:
            content = AESGCM(derive_key(secret, envelope.salt)).decrypt(envelope.nonce, content, None)
        except InvalidTag:
            return None
    return msgspec.json.decode(content, type=_Files)


def _wrong_passphrase(passphrase: str) -> BerthError:
    cause = "is not the passphrase that they were encrypted with" if passphrase else "is not set"
    return BerthError(
        f"The cluster's keys are encrypted in the database, and {PASSPHRASE_VARIABLE} {cause}. "
        "Give it the value that it has for the other servers."
    )


def _only_copy(folder: Path) -> BerthError:
    return BerthError(
        f"The database holds the cluster's keys unencrypted, and that may be their only copy, as {folder} has none. "
        f"Set {PASSPHRASE_VARIABLE} to encrypt them there, or start first a server that has kept its data folder."
    )


def _foreign(folder: Path, names: list[str]) -> BerthError:
    return BerthError(
        f"The database is another cluster's than {' and '.join(str(folder / name) for name in names)}. "
        "Check --database, or give this server an empty data folder."
    )
