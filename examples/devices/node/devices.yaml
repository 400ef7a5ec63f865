# What the board offers. This is no manifest: it goes to /etc/coracle/devices.yaml. See docs/devices.md.
devices:
  # A CP210x serial adapter, in whichever port. `lsusb` shows the ids.
  - name: serial
    usb: "10c4:ea60"
    class: tty
    as: /dev/ttyRADIO
  # The kernel gives each line to one user at a time, so pods can share the chip.
  - name: gpio
    path: /dev/gpiochip0
    shared: 10
  - name: i2c
    path: /dev/i2c-1
    shared: 10
  # One camera has several nodes.
  - name: camera
    path: [/dev/video*, /dev/media*, /dev/v4l-subdev*]
    together: true
