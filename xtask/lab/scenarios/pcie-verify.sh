# about: bdevperf verifies two drives through VFIO, as root and as a user, and Linux agrees
# uses: bare_driver
# image: ssd1.img 128
# image: ssd2.img 128
# qemu: -drive file=ssd1.img,format=raw,if=none,id=ssd1 -drive file=ssd2.img,format=raw,if=none,id=ssd2
# qemu: -device pcie-root-port,id=rp1,chassis=1 -device nvme,id=nvme1,bus=rp1,serial=lab1,drive=ssd1
# qemu: -device pcie-root-port,id=rp2,chassis=2 -device nvme,id=nvme2,bus=rp2,serial=lab2,drive=ssd2,logical_block_size=4096,physical_block_size=4096

readonly HUGEPAGES=/sys/kernel/mm/hugepages/hugepages-2048kB
drives=(--disk "pcie://$SSD1" --disk "trtype:PCIe traddr:$SSD2")

# Each size covers less of the drives than the one before, so all of them leave something to find.
verify_all_sizes() {
    local size
    run_bdevperf "${drives[@]}" -m 0x3 -w verify -o 4M -q 2
    # 516 KiB is just past QEMU's transfer limit, and 12 KiB the least that takes a PRP list.
    for size in $(scaled "516K 12K" "2M 516K 128K 12K 8K 4K"); do
        run_bdevperf "${drives[@]}" -m 0x3 -w verify -o "$size" -q 16
    done
    # The second drive has no blocks this small, so both cores share the first.
    run_bdevperf --disk "pcie://$SSD1" -m 0x3 -w verify -o 512 -q 600
}

# fewest_free_hugepages COMMAND...: runs it, and sets $fewest.
fewest_free_hugepages() {
    local free runner
    "$@" &
    runner=$! fewest=$(<$HUGEPAGES/nr_hugepages)
    while [[ -d /proc/$runner ]]; do
        read -r free <$HUGEPAGES/free_hugepages
        ((free >= fewest)) || fewest=$free
        nap 0.05
    done
    wait "$runner"
}

# expect_stamps DEVICE: the kernel finds bdevperf's sectors at the offsets that they name.
expect_stamps() {
    local offset magic named
    for offset in 0 512 4096 12288 $((512 << 10)) $((516 << 10)) $(((4 << 20) - 512)); do
        read -r magic _ named < <(od -An -tx8 -w24 -j "$offset" -N 24 "$1")
        expect_equal "the stamp at byte $offset of $1" "$magic $((16#$named))" \
            "6672657076656462 $offset"
    done
}

# expect_bare_read ADDRESS SERIAL FILE: the example names the drive, and reads what FILE starts with.
expect_bare_read() {
    local output sum
    output=$(/run/files/bare_driver "$1")
    sum=$(head -c 4M "$3" | sha256sum | cut -d ' ' -f 1)
    expect_match "bare_driver's output" "$output" "serial number $2,.* 4194304 bytes: $sum\$"
}

use_drives
step "a drive that the kernel has is refused"
expect_refusal "tgt pci bind $SSD1" bdevperf --disk "pcie://$SSD1"
tgt pci bind "$SSD1" "$SSD2" --user nobody

step "ordinary pages"
verify_all_sizes

step "hugepages"
echo 64 >$HUGEPAGES/nr_hugepages
defer bash -c "echo 0 >$HUGEPAGES/nr_hugepages"
fewest_free_hugepages verify_all_sizes
expect_between "the fewest free hugepages" "$fewest" 0 56

step "an ordinary user"
# Without udev, the container's node does not get its usual mode.
chmod 666 /dev/vfio/vfio
expect_refusal "limited to 8192 KiB.*needs 17 MiB.*ulimit -l" \
    prlimit --memlock=$((8 << 20)) "${AS_NOBODY[@]}" bdevperf "${drives[@]}"
result=$(prlimit --memlock=$((64 << 20)) "${AS_NOBODY[@]}" \
    bdevperf "${drives[@]}" -m 0x3 -w verify -o 1M -q 8 -t 0.25 --format json)
expect_field "$result" errors 0
check_kernel_log

step "what the driver reads"
start_tgt --disk "pcie://$SSD1?uuid=$(uuid 1)" --disk "pcie://$SSD2?uuid=$(uuid 2)" --allow-any-host
connect
for drive in 1 2; do
    wait_namespace "$(uuid $drive)"
    dd if="$dev" of="read$drive" bs=1M count="$(scaled 5 128)" iflag=direct status=none
done
disconnect
stop_tgt

step "the example of the bare driver reads the same"
expect_bare_read "$SSD1" lab1 read1
expect_bare_read "$SSD2" lab2 read2

step "the kernel's driver reads the same"
tgt pci unbind "$SSD1" "$SSD2"
wait_drive "$SSD1"
expect_data "$dev" 0 read1
expect_stamps "$dev"
wait_drive "$SSD2"
expect_data "$dev" 0 read2
expect_stamps "$dev"
