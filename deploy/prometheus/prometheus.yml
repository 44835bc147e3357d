# List every server by its own address, and no balancer: each tells of itself, and the leader of the cluster too.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: berth
    scheme: https
    authorization:
      credentials_file: berth.token # berth token create --role metrics --name prometheus
    tls_config:
      ca_file: berth-ca.pem # What the server gives at /v1/ca.
    static_configs:
      - targets: ["server.example:7400"]
