"""Security contexts and a Pod's other host settings, as a user and options for Podman."""

from berth.formats.foreign.cursor import Cursor

_SHARING = {"hostPID": "--pid=host", "hostIPC": "--ipc=host"}
_PROFILES = {"seccompProfile": "seccomp", "appArmorProfile": "apparmor"}
_LABELS = ("user", "role", "type", "level")


def _setting(container: Cursor, pod: Cursor, name: str) -> Cursor:
    """The container's own, or else its Pod's."""
    own, shared = container["securityContext"][name], pod["securityContext"][name]
    shared.skip()
    return own or shared


def user_of(container: Cursor, pod: Cursor) -> str | None:
    user, group = _setting(container, pod, "runAsUser"), _setting(container, pod, "runAsGroup")
    non_root = _setting(container, pod, "runAsNonRoot")
    if non_root.boolean() and user.integer(None) == 0:
        user.refuse('this is root, which "runAsNonRoot" forbids. Change one of the two.')
    if not user:
        if non_root.boolean():
            non_root.warn('Berth does not check the image\'s own user. Set "runAsUser" to be sure.')
        group.warn('this counts only beside "runAsUser".')
        return None
    return f"{user.integer()}:{group.integer()}" if group else str(user.integer())


def container_options(container: Cursor, pod: Cursor) -> dict[str, Cursor]:
    """Each option, with the field that asks for it."""
    own, options = container["securityContext"], {}
    own.entries()
    for name, option in {"privileged": "--privileged", "readOnlyRootFilesystem": "--read-only"}.items():
        if own[name].boolean():
            options[option] = own[name]
    if not own["allowPrivilegeEscalation"].boolean(default=True):
        options["--security-opt=no-new-privileges"] = own["allowPrivilegeEscalation"]
    for change in ("drop", "add"):
        options |= {f"--cap-{change}={each.text()}": each for each in own["capabilities"][change]}
    for name, word in _PROFILES.items():
        profile = _setting(container, pod, name)["type"]
        if profile.text("") == "Localhost":
            profile.refuse("Berth has no profiles on its nodes. Write RuntimeDefault.")
        if profile.choice({"RuntimeDefault": False, "Unconfined": True}, False):
            options[f"--security-opt={word}=unconfined"] = profile
    labels = _setting(container, pod, "seLinuxOptions")
    return options | {f"--security-opt=label={key}:{labels[key].text()}": labels for key in _LABELS if labels[key]}


def pod_options(pod: Cursor) -> dict[str, Cursor]:
    shared = pod["securityContext"]
    shared.entries()
    options = {option: pod[name] for name, option in _SHARING.items() if pod[name].boolean()}
    if not pod["hostUsers"].boolean(default=True):
        pod["hostUsers"].refuse("Berth makes no user namespaces. Remove it, or write `runtimeClassName: gvisor`.")
    groups = filter(None, (shared["fsGroup"], *shared["supplementalGroups"]))
    options |= {f"--group-add={each.integer()}": each for each in groups}
    options |= {f"--sysctl={each['name'].text()}={each['value'].text()}": each for each in shared["sysctls"]}
    for alias in pod["hostAliases"]:
        options |= {f"--add-host={name}:{alias['ip'].text()}": alias for name in alias["hostnames"].texts()}
    return options


def is_restriction(option: str) -> bool:
    return option.startswith(("--read-only", "--cap-drop", "--security-opt=no-new", "--security-opt=label"))
