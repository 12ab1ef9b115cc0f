# Give it after compose.yaml: docker compose -f deploy/compose/compose.yaml -f deploy/compose/compose.gpu.yaml up --build
services:
  freshrank:
    image: freshrank:0.1.0-gpu
    build:
      args:
        VARIANT: gpu
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
