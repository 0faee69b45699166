//! Get Features and Set Features.

use crate::support::command::{CC, ENABLED};
use crate::support::*;

const CURRENT: u32 = 0;
const DEFAULT: u32 = 1;
const CAPABILITIES: u32 = 3;

#[test]
fn a_feature_keeps_its_value_until_a_reset() {
    let rig = Rig::new();
    let mut admin = rig.admin();
    for (id, default, value) in [
        (0x01, 7, 0x0102_0303),
        (0x02, 0, 1 << 5),
        (0x05, 0, 20),
        (0x07, 0x7f_007f, 0x3_0003),
        (0x0a, 0, 1),
        (0x0b, 0, 1 << 8),
    ] {
        let get = |admin: &mut Conn, select| admin.ok(Cmd::get_feature(id, select)).result as u32;
        assert_eq!(get(&mut admin, CURRENT), default, "feature {id}");
        admin.ok(Cmd::set_feature(id, value));
        let values = [CURRENT, DEFAULT, CAPABILITIES].map(|select| get(&mut admin, select));
        assert_eq!(values, [value, default, 0b100], "feature {id}");
        admin.ok(Cmd::set(CC, 0));
        admin.ok(Cmd::set(CC, ENABLED));
        assert_eq!(get(&mut admin, CURRENT), default, "feature {id}");
    }
}

#[test]
fn the_cache_is_always_on_and_the_host_identifier_is_connects() {
    let rig = Rig::new();
    let mut admin = rig.admin();
    admin.ok(Cmd::set_feature(0x06, 1));
    assert_eq!(admin.run(Cmd::set_feature(0x06, 0)).status, NOT_CHANGEABLE | DNR);
    assert_eq!(admin.ok(Cmd::get_feature(0x06, CURRENT)).result, 1);
    let identifier = admin.ok(Cmd::get_feature(0x81, CURRENT).cdw(11, 1).room(16)).data;
    assert_eq!(identifier, Connect::ADMIN.host_id);
}

#[test]
fn a_wrong_feature_gets_the_specifications_status_and_changes_nothing() {
    let rig = Rig::new();
    let mut admin = rig.admin();
    for (what, command, status) in [
        ("get an unknown one", Cmd::get_feature(0x0e, CURRENT), INVALID_FIELD),
        ("set an unknown one", Cmd::set_feature(0x0c, 0).data(&[0; 256]), INVALID_FIELD),
        ("a reserved SEL", Cmd::get_feature(0x01, 4), INVALID_FIELD),
        ("save", Cmd::set_feature(0x05 | 1 << 31, 9), NOT_SAVEABLE),
        ("power state 1", Cmd::set_feature(0x02, 1), INVALID_FIELD),
        ("DULBE", Cmd::set_feature(0x05, 1 << 16), INVALID_FIELD),
        ("65,536 submission queues", Cmd::set_feature(0x07, 0xffff), INVALID_FIELD),
        ("65,536 completion queues", Cmd::set_feature(0x07, 0xffff << 16), INVALID_FIELD),
        ("a short host identifier", Cmd::get_feature(0x81, CURRENT).room(8), INVALID_FIELD),
        ("no room for it", Cmd::get_feature(0x81, CURRENT).cdw(11, 1).room(8), SGL_LENGTH),
        ("a new one", Cmd::set_feature(0x81, 1).data(&[1; 16]), SEQUENCE_ERROR),
    ] {
        assert_eq!(admin.run(command).status, status | DNR, "{what}");
    }
    assert_eq!([2, 5].map(|id| admin.ok(Cmd::get_feature(id, CURRENT)).result), [0; 2]);
}

#[test]
fn the_number_of_queues_is_settled_once_and_before_any_exists() {
    let rig = Rig::new();
    let mut admin = rig.admin();
    assert_eq!(admin.ok(Cmd::set_feature(7, 0xfffe_fffe)).result, 0x7f_007f);
    assert_eq!(admin.ok(Cmd::set_feature(7, 0)).result, 0x7f_007f);
    let _io = rig.connect(Format::PLAIN, Connect::ADMIN.io(admin.cntlid, 128));
    assert_eq!(admin.run(Cmd::set_feature(7, 0)).status, SEQUENCE_ERROR | DNR);
}
