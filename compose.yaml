services:
  roundhouse:
    build:
      context: .
      args:
        EXTRAS: ${EXTRAS:-}
    environment:
      ROUNDHOUSE_ADMIN_KEY: ${ROUNDHOUSE_ADMIN_KEY:?Set ROUNDHOUSE_ADMIN_KEY to a long random secret}
      HF_TOKEN:
    ports:
      - 127.0.0.1:8866:8866
    volumes:
      - data:/data
    init: true
    restart: unless-stopped
    # Open requests get 60 seconds to end.
    stop_grace_period: 75s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  data:
