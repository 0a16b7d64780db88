# Whetstone with every part in a container of its own, and no shared disk.
# Put PUBLIC_URL, SECRET_KEY, POSTGRES_PASSWORD and the S3 settings in deploy/.env; see docs/operating.md.
name: whetstone

x-whetstone: &whetstone
  image: whetstone
  build: { context: .., dockerfile: deploy/Dockerfile }
  restart: unless-stopped
  init: true
  environment:
    PUBLIC_URL: ${PUBLIC_URL:?the address that people will open}
    SECRET_KEY: ${SECRET_KEY:?50 random characters}
    DATABASE_URL: postgres://whetstone:${POSTGRES_PASSWORD:?letters and digits}@postgres/whetstone
    REDIS_URL: redis://redis:6379/0
    ENGINE_URLS: http://engine:8001
    S3_BUCKET: ${S3_BUCKET:?an existing bucket}
    S3_ENDPOINT_URL: ${S3_ENDPOINT_URL:-}
    AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?}
    AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?}
    AWS_DEFAULT_REGION: ${AWS_DEFAULT_REGION:-us-east-1}
    HF_TOKEN: ${HF_TOKEN:-}
    METRICS_TOKEN: ${METRICS_TOKEN:-}
    # These have no value here, so each is passed on only if it is set.
    ENGINE_MEMORY_GB:
    WHETSTONE_CACHE_TOKENS:
    WHETSTONE_KERNELS:
    VLLM_COMMAND:
    WHETSTONE_ROLLOUTS:
    OIDC_ISSUER:
    OIDC_CLIENT_ID:
    OIDC_CLIENT_SECRET:
    OIDC_OPEN_SIGNUP:
    ENGINE_SECRET:
    MAX_UPLOAD_MB:
    MAX_STORED_MB:
    FILE_CACHE_GB:
    LOG_RETENTION_DAYS:
    TIME_ZONE:
    LOG_LEVEL:
    # Only nginx can reach the web containers, so its word on a client's address is taken.
    FORWARDED_ALLOW_IPS: "*"
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_started }

x-gpus: &gpus
  resources:
    reservations:
      devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

services:
  nginx:
    image: nginx:1.28
    restart: unless-stopped
    ports: ["${LISTEN:-127.0.0.1:8000}:8080"]
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    depends_on: [web]

  web:
    <<: *whetstone
    command: [web, --host, 0.0.0.0]
    deploy: { replicas: 2 }
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz')"]

  engine:
    <<: *whetstone
    image: whetstone-vllm
    build: { context: .., dockerfile: deploy/Dockerfile, target: with-vllm }
    command: [engine, --host, 0.0.0.0]
    shm_size: 2gb # for tensor parallelism
    volumes: ["engine:/data"]
    deploy: *gpus

  worker:
    <<: *whetstone
    command: [worker, --queues, light]
    volumes: ["worker:/data"]
    # HumanEval, MBPP and MATH need bubblewrap, which Docker's default profiles forbid. They refuse to run without:
    # security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]

  gpu-worker:
    <<: *whetstone
    image: whetstone-compiler
    build: { context: .., dockerfile: deploy/Dockerfile, target: with-compiler }
    command: [worker, --queues, training]
    volumes: ["gpu-worker:/data"]
    shm_size: 2gb
    cpu_shares: 2 # Replies go before training.
    deploy: *gpus

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: whetstone
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, whetstone]
      interval: 2s

  redis:
    image: redis:8
    restart: unless-stopped
    # It holds nothing that the database does not.
    command: [redis-server, --save, ""]

volumes:
  engine:
  worker:
  gpu-worker:
  postgres:
