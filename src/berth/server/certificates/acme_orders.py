"""One order at an ACME server, proved by HTTP-01. The library blocks, so each call runs on a thread."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta

from acme import challenges, client, errors, messages
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from josepy.errors import Error as JoseError
from josepy.jwa import ES256
from josepy.jwk import JWKEC

from berth.model.backoff import delays
from berth.model.errors import Unavailable
from berth.model.version import VERSION
from berth.net import certificates
from berth.server.certificates.pairs import Pair, pair_of
from berth.server.certificates.settings import AcmeSettings

CALL_TIMEOUT_S = 15
ORDER_TIMEOUT_S = 180
FINALIZE_TIMEOUT = timedelta(seconds=30)
MAX_CAUSE_CHARS = 400


async def order(
    settings: AcmeSettings, seed: bytes, host: str, publish: Callable[[dict[str, str]], Awaitable[None]]
) -> Pair:
    """The account's key is derived from `seed`. `publish` returns when routers give these answers, by token."""
    account_key = JWKEC(key=ec.derive_private_key(int.from_bytes(seed[:31]) + 1, ec.SECP256R1()))
    key = certificates.new_key()
    try:
        async with asyncio.timeout(ORDER_TIMEOUT_S):
            session = await asyncio.to_thread(_sign_in, settings, account_key)
            placed = await asyncio.to_thread(session.new_order, _signing_request(host, key))
            for authorization in placed.authorizations:
                await _prove(session, account_key, authorization, publish)
            done = await asyncio.to_thread(session.finalize_order, placed, datetime.now() + FINALIZE_TIMEOUT)
            return pair_of(done.fullchain_pem, key)
    except (TimeoutError, errors.TimeoutError):
        raise Unavailable("The ACME server did not finish the order in time.") from None
    except (errors.Error, JoseError, OSError, ValueError, KeyError) as error:
        cause = error.error if isinstance(error, errors.IssuanceError) else error
        raise Unavailable(f"The order at the ACME server failed: {_in_words(cause)}.") from None


def _sign_in(settings: AcmeSettings, key: JWKEC) -> client.ClientV2:
    network = client.ClientNetwork(key, alg=ES256, user_agent=f"berth/{VERSION}", timeout=CALL_TIMEOUT_S)
    if settings.authorities:
        network.verify_ssl = str(settings.authorities)  # type: ignore[assignment]  # It goes to `requests` as it is.
    session = client.ClientV2(client.ClientV2.get_directory(settings.directory, network), network)
    try:
        session.new_account(messages.NewRegistration.from_data(email=settings.contact, terms_of_service_agreed=True))
    except errors.ConflictError as known:
        network.account = messages.RegistrationResource(uri=known.location, body=messages.Registration())
    return session


def _signing_request(host: str, key: certificates.PrivateKey) -> bytes:
    request = x509.CertificateSigningRequestBuilder(x509.Name([]))
    request = request.add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=True)
    return request.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


async def _prove(
    session: client.ClientV2,
    account_key: JWKEC,
    authorization: messages.AuthorizationResource,
    publish: Callable[[dict[str, str]], Awaitable[None]],
) -> None:
    if authorization.body.status == messages.STATUS_VALID:
        return
    offered = next((each for each in authorization.body.challenges if isinstance(each.chall, challenges.HTTP01)), None)
    if offered is None:
        raise Unavailable("The ACME server offers no HTTP-01 challenge.")
    response, answer = offered.chall.response_and_validation(account_key)
    await publish({offered.chall.encode("token"): answer})
    await asyncio.to_thread(session.answer_challenge, offered, response)
    for delay_s in delays(0.25, 5):
        await asyncio.sleep(delay_s)
        authorization, _ = await asyncio.to_thread(session.poll, authorization)
        if authorization.body.status != messages.STATUS_PENDING:
            break
    if authorization.body.status != messages.STATUS_VALID:
        cause = next((each.error for each in authorization.body.challenges if each.error), authorization.body.status)
        raise Unavailable(
            f"The ACME server could not check the host, whose port 80 must lead to a router: {_in_words(cause)}."
        )


def _in_words(cause: object) -> str:
    text = cause.detail if isinstance(cause, messages.Error) and cause.detail else str(cause) or type(cause).__name__
    return " ".join(text.split())[:MAX_CAUSE_CHARS].rstrip(".")
