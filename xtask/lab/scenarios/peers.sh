# about: cargo xtask compare runs against the kernel's target and host, fio and bare sockets
# needs: io_uring, for the cases that compare it
# packages: jq

compare=(xtask compare --bin-dir "$(dirname "$(command -v tgt)")" --dir . --size 16 --pairs 1 --seconds 1)

step "what is missing is named"
expect_report "spdk-read +not run: it needs --spdk.*kernel-both +not run: .*null_blk" \
    "${compare[@]}" spdk-read kernel-both

step "each kind of side"
modprobe --all nvme-tcp nvmet-tcp null_blk
defer modprobe --remove null_blk
mount -t configfs configfs /sys/kernel/config
defer umount /sys/kernel/config
read -ra cases <<<"$(scaled 'kernel-host kernel-target bare-single file-io_uring' 'kernel bare file self')"
"${compare[@]}" --json figures.out "${cases[@]}"
expect_equal "cases with no ratio" "$(jq '[.cases[] | select(.ratio.median > 0 | not)]' figures.out)" "[]"

step "nothing is left behind"
expect_equal "what is left" "$(echo /sys/kernel/config/nvmet/{ports,subsystems}/* /sys/class/nvme/* compare-*)" ""
