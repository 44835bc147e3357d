# An Eclipse Ankaios manifest: a web server whose port and page come from configs.
#   berth up --node-name agent_A
#   berth apply -f examples/migrating/ankaios.yaml
#   curl http://localhost:8081/
apiVersion: v1
workloads:
  dashboard:
    runtime: podman
    agent: agent_A
    restartPolicy: ALWAYS
    tags:
      team: cockpit
    configs:
      site: dashboard_site
    files:
      - mountPoint: /www/index.html
        data: |
          {{#each site.gauges}}
          <p>{{this}}</p>
          {{/each}}
    runtimeConfig: |
      image: docker.io/library/busybox:1.37
      commandOptions: ["-p", "{{site.port}}:8000", "--entrypoint", "sh"]
      commandArgs: ["-c", "trap 'sleep 1 && echo leaving with 3; exit 3' TERM; httpd -f -p 8000 -h /www & wait"]
configs:
  dashboard_site:
    port: "8081"
    gauges: [speed, charge]
