//! What the Linux host does and needs between the handshake and a usable disk.

use bdev_core::{Disk, NullDisk};
use nvmf_target::SubsystemOptions;

use crate::support::command::{CAP, CC, CRTO, DISABLED, ENABLED, IN_CAPSULE_LEN, VS};
use crate::support::rig::{BLOCKS, TestDisk};
use crate::support::*;

#[test]
fn linuxs_order_of_commands_brings_up_a_disk() {
    let (rig, connect) = (Rig::new(), Connect { kato_ms: 5000, ..Connect::ADMIN });
    let mut admin = rig.open(Format::PLAIN);
    let cntlid = admin.ok(connect.command()).result;
    assert!((1..0xfff0).contains(&cntlid), "the upper half would ask for authentication");

    let cap = admin.ok(Cmd::get(CAP)).result;
    let bits = |low: u32, count: u32| cap >> low & ((1 << count) - 1);
    let (mqes, to, css, mpsmin, crwms) =
        (bits(0, 16), bits(24, 8), bits(37, 8), bits(48, 4), bits(59, 1));
    assert_eq!((mqes, to, css, mpsmin, crwms), (1023, 60, 1, 0, 1));
    admin.ok(Cmd::set(CC, DISABLED));
    assert_eq!((admin.ok(Cmd::get(CAP)).result, admin.csts()), (cap, 0));
    assert_eq!(admin.ok(Cmd::get(CRTO)).result, to);
    admin.ok(Cmd::set(CC, ENABLED));
    assert_eq!((admin.csts(), admin.ok(Cmd::get(CC)).result), (1, ENABLED.into()));
    assert_eq!(admin.ok(Cmd::get(VS)).result, 0x2_0000);
    assert_eq!(le(&admin.ok(Cmd::identify(1, 0)).data, 78, 2), cntlid);
    admin.ok(Cmd::log(0x05, 0, 4096));
    admin.ok(Cmd::identify(6, 0));
    admin.ok(Cmd::keep_alive());
    assert_eq!(admin.ok(Cmd::set_feature(7, 0x3_0003)).result, 0x3_0003);

    let mut queues: Vec<_> = (0..4).map(|_| rig.open(Format::PLAIN)).collect();
    for (qid, queue) in (1..).zip(&mut queues) {
        assert_eq!(queue.ok(connect.io(cntlid as u16, qid).command()).queue, Some((1, qid)));
    }
    admin.ok(Cmd::set_feature(0x0b, 1 << 8));
    let event = admin.submit(Cmd::event_request());
    assert_eq!(nsids(&admin.ok(Cmd::identify(2, 0)).data), [1]);
    for cid in [3, 8, 0].map(|cns| admin.submit(Cmd::identify(cns, 1))) {
        assert_eq!(admin.reply(cid).data.len(), 4096);
    }
    queues[0].ok(Cmd::write(8, &pattern(1, 4096)));
    assert!(queues[3].ok(Cmd::read(8, 4096)).data == pattern(1, 4096));
    assert!(!admin.has_reply(event));
}

#[test]
fn identify_controller_has_what_linux_insists_on() {
    let rig = Rig::new();
    let data = rig.admin().ok(Cmd::identify(1, 0)).data;
    for (name, offset, len, value) in [
        ("CMIC", 76, 1, 0b1011),
        ("MDTS", 77, 1, 10),
        ("VER", 80, 4, 0x2_0000),
        ("OAES", 92, 4, 1 << 8 | 1 << 11),
        ("CTRATT", 96, 4, 1),
        ("CNTRLTYPE", 111, 1, 1),
        ("OACS", 256, 2, 0),
        ("AERL", 259, 1, 3),
        ("APSTA", 265, 1, 0),
        ("KAS", 320, 2, 1),
        ("ANAGRPMAX and NANAGRPID", 344, 8, 1024 | 1024 << 32),
        ("SQES and CQES", 512, 2, 0x4466),
        ("MAXCMD", 514, 2, 1024),
        ("NN", 516, 4, 1024),
        ("ONCS", 520, 2, 0b11_1101),
        ("FUSES", 522, 2, 1),
        ("VWC", 525, 1, 0b111),
        ("SGLS", 536, 4, 1 | 1 << 20 | 1 << 21),
        ("MNAN", 540, 4, 1024),
        ("IOCCSZ", 1792, 4, (64 + IN_CAPSULE_LEN as u64) / 16),
        ("IORCSZ", 1796, 4, 1),
        ("ICDOFF", 1800, 2, 0),
        ("MSDBD", 1803, 1, 1),
    ] {
        assert_eq!(le(&data, offset, len), value, "{name}");
    }
    assert_eq!((text(&data, 24, 40), text(&data, 768, 256)), ("Millrace", SUBSYSTEM));
    assert_eq!(data[768 + SUBSYSTEM.len()], 0);
}

#[test]
fn a_serial_number_is_the_users_or_the_same_at_each_start() {
    let serial = |rig: &Rig, subsystem| {
        let mut admin = rig.enable(Format::PLAIN, Connect { subsystem, ..Connect::ADMIN });
        text(&admin.ok(Cmd::identify(1, 0)).data, 4, 20).to_owned()
    };
    let (rig, names) = (Rig::new(), ["nqn.2026-12.com.example:a", "nqn.2026-12.com.example:b"]);
    rig.add_subsystem(names[0]);
    assert_eq!(serial(&rig, SUBSYSTEM), serial(&Rig::new(), SUBSYSTEM));
    assert_ne!(serial(&rig, SUBSYSTEM), serial(&rig, names[0]));

    let add = |serial| rig.target.add_subsystem(names[1], &SubsystemOptions::new().serial(serial));
    assert!(add("twenty-one characters").unwrap_err().to_string().contains("at most 20"));
    let named = add("S1").unwrap();
    named.allow_any_host(true);
    named.add_listener(&rig.listener).unwrap();
    assert_eq!(serial(&rig, names[1]), "S1");
}

#[test]
fn mdts_is_a_transfer_that_the_pool_can_serve() {
    let rig = Rig::with(1, 256 * KIB);
    let (mut admin, mut io) = rig.host(HOST);
    let most = 4096 << admin.ok(Cmd::identify(1, 0)).data[77];
    io.ok(Cmd::write(0, &pattern(1, most)));
    assert!(io.ok(Cmd::read(0, most)).data == pattern(1, most));
    assert_eq!(io.run(Cmd::read(0, most + BLOCK)).status, INVALID_FIELD | DNR);
}

#[test]
fn a_namespace_is_described_with_its_size_identity_and_state() {
    let rig = Rig::new();
    let mut admin = rig.admin();
    let (data, identity) = (admin.ok(Cmd::identify(0, 1)).data, rig.disk.identity());
    assert_eq!([le(&data, 0, 8), le(&data, 8, 8)], [BLOCKS; 2]);
    // NLBAF, FLBAS, NMIC, NSATTR and the only format.
    assert_eq!((data[25], data[26], data[30], data[99], le(&data, 128, 4)), (0, 0, 1, 0, 9 << 16));
    assert_eq!(data[104..120], identity.nguid);

    let mut descriptors =
        [&[2, 16, 0, 0], &identity.nguid[..], &[3, 16, 0, 0], identity.uuid.as_bytes(), &[4, 1]]
            .concat();
    descriptors.resize(4096, 0);
    assert!(admin.ok(Cmd::identify(3, 1)).data == descriptors);
    let independent = admin.ok(Cmd::identify(8, 1)).data;
    assert_eq!((independent[1], independent[8], independent[14]), (1, 0, 1), "NMIC, NSATTR, NSTAT");

    rig.subsystem.add_namespace(&TestDisk::new(|info| info.read_only = true).disk).unwrap();
    assert_eq!(admin.ok(Cmd::identify(0, 2)).data[99], 1);
    assert_eq!(admin.ok(Cmd::identify(8, 2)).data[8], 1);
}

#[test]
fn lengths_follow_each_namespaces_block_size() {
    let rig = Rig::new();
    rig.subsystem.add_namespace(&Disk::new("4k", NullDisk::new(4096, 9)).unwrap()).unwrap();
    let (mut admin, mut io) = rig.host(HOST);
    assert_eq!(admin.ok(Cmd::identify(0, 2)).data[130], 12);
    let two_blocks = || Cmd::read(7, 2 * BLOCK).nsid(2);
    assert_eq!(io.run(two_blocks()).status, SGL_LENGTH | DNR);
    assert!(io.ok(two_blocks().room(8192)).data == [0; 8192]);
}

#[test]
fn an_inactive_namespace_is_described_by_zeroes() {
    let rig = Rig::new();
    let mut admin = rig.admin();
    for cns in [0, 5, 8] {
        assert!(admin.ok(Cmd::identify(cns, 2)).data == [0; 4096], "CNS {cns}");
    }
}

#[test]
fn wrong_admin_commands_get_the_specifications_status() {
    let rig = Rig::new();
    let mut admin = rig.admin();
    for (what, command, status) in [
        ("Create I/O Submission Queue", Cmd::new(0x01), INVALID_OPCODE),
        ("Format NVM", Cmd::new(0x80).nsid(1), INVALID_OPCODE),
        ("Disconnect", Cmd::fabrics(0x08), INVALID_OPCODE),
        ("another security protocol", Cmd::fabrics(0x05), INVALID_FIELD),
        ("a fused command", Cmd::identify(1, 0).fuse(1), INVALID_FIELD),
        ("an unknown CNS", Cmd::identify(0x7f, 0), INVALID_FIELD),
        ("another command set", Cmd::identify(6, 0).cdw(11, 2 << 24), INVALID_FIELD),
        ("NSID 0", Cmd::identify(0, 0), INVALID_NAMESPACE),
        ("an NSID above NN", Cmd::identify(0, 1025), INVALID_NAMESPACE),
        ("all namespaces", Cmd::identify(0, u32::MAX), INVALID_NAMESPACE),
        ("descriptors of no namespace", Cmd::identify(3, 2), INVALID_NAMESPACE),
        ("a list from FFFFFFFEh", Cmd::identify(2, u32::MAX - 1), INVALID_NAMESPACE),
        ("too little room", Cmd::identify(1, 0).room(4092), SGL_LENGTH),
        ("data in the wrong direction", Cmd::identify(1, 0).data(&[0; 4096]), SGL_TYPE),
        ("a keyed SGL", Cmd::identify(1, 0).sgl(0x40, 0, 4096), SGL_TYPE),
        ("CAP as 4 bytes", Cmd::get(CAP).cdw(10, 0), INVALID_FIELD),
        ("VS as 8 bytes", Cmd::get(VS).cdw(10, 1), INVALID_FIELD),
        ("a register of PCIe's", Cmd::get(0x24), INVALID_FIELD),
        ("a write to VS", Cmd::set(VS, 0), INVALID_FIELD),
        ("a reserved SHN", Cmd::set(CC, ENABLED | 3 << 14), INVALID_FIELD),
        ("8 KiB pages", Cmd::set(CC, ENABLED | 1 << 7), INVALID_FIELD),
    ] {
        assert_eq!(admin.run(command).status, status | DNR, "{what}");
    }
    assert_eq!((admin.ok(Cmd::get(CC)).result, admin.csts()), (ENABLED.into(), 1));
}

#[test]
fn before_enabling_only_properties_and_keep_alive_work() {
    let rig = Rig::new();
    let mut admin = rig.connect(Format::PLAIN, Connect::ADMIN);
    for command in [Cmd::identify(1, 0), Cmd::event_request(), Cmd::set_feature(7, 0)] {
        assert_eq!(admin.run(command).status, SEQUENCE_ERROR | DNR);
    }
    admin.ok(Cmd::keep_alive());
    assert_eq!(admin.csts(), 0);
}
