# about: bdevperf verifies the kernel's nvmet-tcp, with and without digests and through discovery
# deadline: 180

kernel_nqn=nqn.2026-12.local.millrace:kernel
subsystem=/sys/kernel/config/nvmet/subsystems/$kernel_nqn
port=/sys/kernel/config/nvmet/ports/1

add_scsi_disk 512
defer remove_scsi_disk
modprobe nvmet-tcp
mount -t configfs configfs /sys/kernel/config
defer umount /sys/kernel/config

mkdir "$subsystem" "$subsystem/namespaces/1" "$port"
defer rmdir "$port" "$subsystem/namespaces/1" "$subsystem"
echo 1 >"$subsystem/attr_allow_any_host"
echo "$disk" >"$subsystem/namespaces/1/device_path"
echo 1 >"$subsystem/namespaces/1/enable"
echo tcp >"$port/addr_trtype"
echo ipv4 >"$port/addr_adrfam"
echo 127.0.0.1 >"$port/addr_traddr"
echo 4420 >"$port/addr_trsvcid"
ln -s "$subsystem" "$port/subsystems/"
defer rm "$port/subsystems/$kernel_nqn"

verify() {
    local before
    step "$1, $2 bytes"
    before=$(block_stat "$disk" writes)
    run_bdevperf -w verify -q 16 -o "$2" --disk "$1"
    (($(block_stat "$disk" writes) > before)) || fail "no write reached $disk"
}

# Small writes travel in the capsule and large ones after an R2T.
for size in 4096 262144; do
    verify "tcp://127.0.0.1:4420/$kernel_nqn" "$size"
    verify "tcp://127.0.0.1:4420/$kernel_nqn?digests=both" "$size"
done
verify tcp://127.0.0.1:4420 4096
