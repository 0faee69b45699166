# about: pktfwd brings two E810 models up through vfio-pci, and they verify the frames that it forwards
# e810: 2
# uses: forward

readonly PORT0=0000:00:10.0 PORT1=0000:00:11.0
readonly BOTH=(--port "pcie://$PORT0" --port "pcie://$PORT1" --package /run/lab/ice.pkg)
export MILLRACE_LAB_PHYSICAL_IOVA=1
verified=0

has_verified() {
    e810 "$1" counts
    (($(json_field "$counts" verified) == verified))
}

# exchange FRAMES SIZE: each model offers that many, and must get the other's intact and in order.
# They are never more than a Tx ring holds, so none may be dropped however slow the models are.
exchange() {
    e810 0 offer "$@"
    e810 1 offer "$@"
    verified=$((verified + $1))
    wait_for "port 0 to verify $verified frames" has_verified 0
    wait_for "port 1 to verify $verified frames" has_verified 1
}

# expect_forwarded FRAMES: `pktfwd` stops, having forwarded that many each way.
expect_forwarded() {
    stop_pktfwd
    expect_field "$report" rx_packets $((2 * $1))
    expect_field "$report" tx_packets $((2 * $1))
    expect_field "$report" dropped 0
}

step "bind"
expect_refusal "$PORT0.*tgt pci bind" pktfwd "${BOTH[@]}"
tgt pci bind "$PORT0" "$PORT1"

step "testpmd's published line, until the rings have wrapped"
start_pktfwd --force-max-simd-bitwidth=512 -l 0 -n 8 --socket-mem 512,512 -a 00:10.0 -a 00:11.0 \
    -- --nb-cores 1 --rxq 1 --txq 1 -a --rxd 1024 --txd 1024 --forward-mode=io --burst=32 \
    --package /run/lab/ice.pkg
rounds=$(scaled 2 100)
for ((round = 0; round < rounds; round++)); do exchange 900 64; done
expect_refusal "$PORT0.*another process" pktfwd "${BOTH[@]}"
expect_forwarded $((rounds * 900))
expect_field "$report" path avx2

step "SSE, four queues on two threads, and a cable that is pulled"
start_pktfwd "${BOTH[@]}" --force-max-simd-bitwidth 128 --rxq 4 --nb-cores 2 --forward-mode mac
exchange 500 1518
e810 1 cable out
wait_for "the link to fall" pktfwd_has_said "$PORT1: the link is down"
: >pktfwd.err
e810 1 cable in
wait_for "the link to rise" pktfwd_has_said "$PORT1: the link is up"
exchange 500 65
expect_forwarded 1000
expect_field "$report" path sse

step "scalar, with jumbo frames, after a process that was killed"
start_pktfwd "${BOTH[@]}"
exchange 100 64
stop_pktfwd KILL
start_pktfwd "${BOTH[@]}" --force-max-simd-bitwidth 64 --max-pkt-len 9018 --rxd 64 --txd 512
exchange 300 9018
expect_forwarded 300
expect_field "$report" path scalar

step "the example, which stops when the cards have sent a megabyte"
: >forward.out
DDP_PACKAGE=/run/lab/ice.pkg /run/files/forward "$PORT0" "$PORT1" >>forward.out &
example=$!
wait_for "the example to forward" grep -q "^forwarding" forward.out
exchange 500 1004
wait "$example" || fail "the example ended with status $?"
expect_match "its counts" "$(<forward.out)" \
    "$PORT0: received 500, sent 500.$PORT1: received 500, sent 500$"

step "the kernel asks for a port back"
start_pktfwd "${BOTH[@]}"
echo "$PORT1" >/sys/bus/pci/drivers/vfio-pci/unbind
expect_pktfwd_exit 1
expect_match "the log" "$(<pktfwd.err)" "error: $PORT1: the kernel asked for the device"
