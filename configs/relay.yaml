# slotflow relay configs/relay.yaml
#
# This is spray's format, and a spray config works as it is.

port: 3000
sources:
  main:
    url: ${GEYSER_URL}
    x_token: ${GEYSER_TOKEN}
