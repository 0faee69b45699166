# about: fio verifies transfers of 512 bytes to 1 MiB, without digests and with both
# deadline: 300

# Jobs run in turn. fio checks each block's length, so an earlier job's data never passes for new.
verify_all_sizes() {
    local jobs=() size count
    count=$(scaled 128 2048)
    # 4.5, 8.5 and 129 KiB lie just past the usual in-capsule and transfer limits.
    for size in 512 4096 4608 8192 8704 65536 132096 1048576; do
        jobs+=(--name "$size" --bs "$size")
        jobs+=(--size $((size * count < region ? size * count : region / size * size)))
    done
    jobs+=(--name mixed --bsrange 512-1M --size "$region")
    fio --output fio.out --filename "$dev" --ioengine libaio --direct 1 --iodepth 32 --thread \
        --rw randwrite --verify crc32c --verify_fatal 1 --stonewall "${jobs[@]}"
    expect_equal "the number of jobs that read back" "$(grep -c '^ *read: IOPS' fio.out)" 9
}

region=$(($(scaled 16 256) << 20))
start_tgt --disk "file:disk.img?size=$region&uuid=$(uuid 1)"

step "no digests"
connect
wait_namespace "$(uuid 1)"
verify_all_sizes
disconnect

step "header and data digests"
connect --hdr-digest --data-digest
wait_namespace "$(uuid 1)"
verify_all_sizes
