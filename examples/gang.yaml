# A leader and three workers estimate pi together. They start all at once or not at all, find each other through
# the variables that Berth sets, and add up their parts in an all-reduce, so that each ends with the same total.
#
#   berth apply -f examples/gang.yaml
#   berth wait job pi --for Succeeded
#   berth logs job pi
#   berth delete -f examples/gang.yaml
apiVersion: berth/v1
kind: Config
metadata: {name: pi}
spec:
  data:
    pi.py: |
      import os, socket, time

      RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
      LEADER = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
      STEPS = 100_000
      socket.setdefaulttimeout(60)

      def lead(part):
          family = socket.getaddrinfo(*LEADER)[0][0]
          with socket.create_server(LEADER, family=family) as server:
              workers = [server.accept()[0].makefile("rw") for _ in range(WORLD_SIZE - 1)]
          total = part + sum(float(worker.readline()) for worker in workers)
          for worker in workers:
              print(total, file=worker, flush=True)
          return total

      def follow(part):
          for _ in range(600):
              try:
                  leader = socket.create_connection(LEADER).makefile("rw")
              except ConnectionRefusedError:  # The leader does not listen yet.
                  time.sleep(0.1)
              else:
                  print(part, file=leader, flush=True)
                  return float(leader.readline())
          raise SystemExit("The leader never listened.")

      part = sum(4 / (1 + ((step + 0.5) / STEPS) ** 2) for step in range(RANK, STEPS, WORLD_SIZE)) / STEPS
      total = lead(part) if RANK == 0 else follow(part)
      who = f"{os.environ['BERTH_GROUP']} {os.environ['BERTH_GROUP_INDEX']}"
      print(f"{who}, rank {RANK} of {WORLD_SIZE}: pi is {total:.8f}")
---
apiVersion: berth/v1
kind: Job
metadata: {name: pi}
spec:
  repair: gang  # An all-reduce cannot go on without one of its members, so all start again.
  timeLimit: 5m
  groups:
    - name: leader
      task:
        command: [python3, pi.py]
        files: {pi.py: {config: pi, key: pi.py}}
        resources: {cpu: 200m}
    - name: worker
      count: 3
      task:
        command: [python3, pi.py]
        files: {pi.py: {config: pi, key: pi.py}}
        resources: {cpu: 100m}
