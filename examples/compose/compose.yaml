# Two model servers and a front end. Nothing here is special to gpuwrap but the last service's share.
services:
  chat:
    image: ${IMAGE:-busybox}
    command: &serve sh -c 'echo "GPUs [$$GPUWRAP_GRANTED]"; exec sleep infinity'
    init: true
    network_mode: none
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  front:
    image: ${IMAGE:-busybox}
    command: *serve
    init: true
    network_mode: none
    depends_on: [chat, embed]

  embed:
    image: ${IMAGE:-busybox}
    command: *serve
    init: true
    network_mode: none
    scale: 2
    environment:
      GPUWRAP_GPUS: "0.5"
