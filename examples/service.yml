# dispatch deploy examples/service.yml --wait
name: web
# A loopback VM has an address of its own, on a machine that it shares with the others.
command: [sh, -c, 'exec python3 -m http.server 8080 --bind "${DISPATCH_INSTANCE_ADDRESS:-0.0.0.0}"']
port: 8080
vcpus: 0.5
replicas: 3
health: {http: /}
