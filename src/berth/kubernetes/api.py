"""The calls that the controller makes to Kubernetes, on plain dicts. Its Role grants these and no others."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import cast

from lightkube import ApiError, Client, ConfigError, KubeConfig, operators
from lightkube.resources.core_v1 import Node, Pod, PodTemplate
from lightkube.types import PatchType

from berth.kubernetes.groups import GROUP, Json
from berth.model.errors import BerthError, Invalid, NotFound, Unavailable


@contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        sort = NotFound if error.status.code == NotFound.http_status else BerthError
        raise sort(f"Kubernetes refused: {error.status.message}") from None
    except Exception as error:  # lightkube lets through the errors of whichever HTTP library it is built on.
        raise Unavailable(f"Kubernetes did not answer: {error!r}") from error


class Kubernetes:
    def __init__(self, namespace: str | None) -> None:
        """With `KUBECONFIG` if it is set, as for kubectl, and otherwise the pod's ServiceAccount."""
        try:
            named = os.environ.get("KUBECONFIG")
            self._client = Client(KubeConfig.from_file(named) if named else None, namespace=namespace)
        except ConfigError as error:
            raise Invalid(f"There is no way to Kubernetes: {error}. Run in a pod, or set KUBECONFIG.") from None
        self.namespace: str = self._client.namespace

    def templates(self) -> list[Json]:
        with _translating_errors():
            return [each.to_dict() for each in self._client.list(PodTemplate, labels={GROUP: operators.exists()})]

    def pods(self) -> list[Json]:
        with _translating_errors():
            return [each.to_dict() for each in self._client.list(Pod, labels={GROUP: operators.exists()})]

    def machine_labels(self, name: str) -> dict[str, str]:
        with _translating_errors():
            return dict(self._client.get(Node, name).to_dict()["metadata"].get("labels", {}))

    def create(self, pod: Json) -> str:
        with _translating_errors():
            return str(self._client.create(cast(Pod, Pod.from_dict(pod))).to_dict()["metadata"]["name"])

    def annotate(self, pod: str, annotations: Mapping[str, str | None]) -> None:
        """None removes one."""
        with _translating_errors():
            self._client.patch(Pod, pod, {"metadata": {"annotations": annotations}}, patch_type=PatchType.MERGE)

    def delete(self, pod: str) -> None:
        with suppress(NotFound), _translating_errors():
            self._client.delete(Pod, pod)
