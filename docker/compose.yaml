# A Prefect server on PostgreSQL, MinIO and two nodes, on one machine.
#
#   export STAGEIN_PASSWORD=$(openssl rand -hex 16)
#   docker compose -f docker/compose.yaml up --build
#
# The UI is at http://127.0.0.1:4200, and asks for admin:PASSWORD.
name: stagein

x-image: &image
  image: stagein:local
  pull_policy: never
  init: true
  restart: unless-stopped

x-client: &client
  PREFECT_API_URL: http://prefect:4200/api
  PREFECT_API_AUTH_STRING: admin:${STAGEIN_PASSWORD:?Set it to 8 or more letters and digits}
  AWS_ENDPOINT_URL: http://minio:9000
  AWS_ACCESS_KEY_ID: stagein
  AWS_SECRET_ACCESS_KEY: ${STAGEIN_PASSWORD}
  AWS_EC2_METADATA_DISABLED: "true"

services:
  postgres:
    image: postgres:17-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${STAGEIN_PASSWORD}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, prefect]
      interval: 2s
      retries: 30

  prefect:
    <<: *image
    build: { context: .., dockerfile: docker/Dockerfile } # for the fleet and the nodes too
    entrypoint: [prefect]
    command: [server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${STAGEIN_PASSWORD}@postgres:5432/prefect
      PREFECT_SERVER_API_AUTH_STRING: admin:${STAGEIN_PASSWORD}
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/stagein/ui
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
      DO_NOT_TRACK: "1"
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: { condition: service_healthy }
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 3s
      retries: 60

  minio:
    image: quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z
    restart: unless-stopped
    # A folder at the top is a bucket.
    entrypoint: [sh, -c]
    command: ["mkdir -p /data/corpora && exec minio server /data --address :9000"]
    environment:
      MINIO_ROOT_USER: stagein
      MINIO_ROOT_PASSWORD: ${STAGEIN_PASSWORD}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: [minio:/data]

  fleet:
    <<: *image
    command: [fleet, serve]
    environment: *client
    depends_on:
      prefect: { condition: service_healthy }

  # A node waits for nothing: it stages when the source is there, and registers when the server is.
  node-1:
    <<: *image
    command: [node, /etc/stagein/node.toml, --node, node-1]
    environment: *client
    volumes: [./node.toml:/etc/stagein/node.toml:ro, node-1:/data]

  node-2:
    <<: *image
    command: [node, /etc/stagein/node.toml, --node, node-2]
    environment: *client
    volumes: [./node.toml:/etc/stagein/node.toml:ro, node-2:/data]

volumes: { postgres: {}, minio: {}, node-1: {}, node-2: {} }
