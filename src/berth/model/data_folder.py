"""The names in a data folder."""

SERVER_FILE = "server.json"
TOKEN_FILE = "admin.token"
DATABASE_FILE = "berth.db"
SERVER_LOCK = "server.lock"
AGENT_LOCK = "agent.lock"
BUILDS_FOLDER = "builds"
NODE_FOLDER = "node"

AUTHORITY_FILE = "ca.crt"
TLS_FOLDER = "tls"
SEALING_KEY_FILE = "secrets.key"
SNAPSHOT_PLACE_FILE = "snapshots.place"

# In the node's folder.
CREDENTIAL_FILE = "credential.json"
REVOCATIONS_FILE = "revocations.json"
CERTIFICATE_FILE = "certificate.pem"
ROUTER_CERTIFICATES_FOLDER = "router-certificates"
PEER_PORT_FILE = "peer.port"
