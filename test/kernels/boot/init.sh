#!/usr/bin/busybox sh
# The guest's first process. It runs /guest/run with its output on the second
# serial port, writes the exit status to the third, and powers off.
/usr/bin/busybox mkdir -p /proc /sys /dev /run /tmp /var/lib /busybox
/usr/bin/busybox mount -t proc proc /proc
/usr/bin/busybox --install -s /busybox
export PATH=/guest/bin:/usr/sbin:/usr/bin:/busybox HOME=/tmp
mount -t sysfs sysfs /sys
# Docker's daemon does not start without cgroups.
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t devtmpfs devtmpfs /dev
ln -s /busybox/sh /usr/bin/sh
# Modules load on demand, as on a real node.
ln -s /busybox/modprobe /usr/sbin/modprobe
ip link set lo up

if [ -d /guest/control-plane ]; then
	modprobe -a virtio_pci virtio_net
	# The addresses of qemu's user-mode network.
	ip address add 10.0.2.15/24 dev eth0
	ip link set eth0 up
	ip route add default via 10.0.2.2
fi

stty -F /dev/ttyS1 -onlcr
sh /guest/run </dev/null >/dev/ttyS1 2>&1
echo $? >/dev/ttyS2
# Setting a port's mode waits until its output has left.
stty -F /dev/ttyS1 sane
stty -F /dev/ttyS2 sane
poweroff -f
