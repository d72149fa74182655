# docker compose up                  serves on 127.0.0.1:8000
# docker compose --profile gpu up    also serves from the GPU on 127.0.0.1:8001, with the same store
name: lossd

x-server: &server
  environment:
    # The ports are published on loopback only, so a token is optional. Set one before publishing them further.
    LOSSD_NO_AUTH: "true"
    LOSSD_TOKEN: ${LOSSD_TOKEN:-}
    LOSSD_ALLOWED_HOSTS: localhost,127.0.0.1,[::1],lossd,lossd-gpu
  volumes:
    - store:/data
  read_only: true
  tmpfs:
    - /tmp
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 30s # longer than LOSSD_SHUTDOWN_TIMEOUT

services:
  lossd:
    <<: *server
    build: .
    ports:
      - 127.0.0.1:8000:8000

  lossd-gpu:
    <<: *server
    profiles: [gpu]
    build:
      context: .
      args:
        TORCH_BUILD: cu130
    command: [serve, --device, cuda, --workers, "1"]
    ports:
      - 127.0.0.1:8001:8000
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  store:
