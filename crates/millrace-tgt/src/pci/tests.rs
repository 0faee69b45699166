//! The commands, on made-up machines.

mod binding;
mod doctor;
mod list;
mod made_up;

pub(crate) fn listed_fields() -> Vec<String> {
    let made = made_up::MadeUp::new();
    let report = super::doctor::examine(&made.machine(), &[], 1 << 20);
    let devices = listing::json_fields("tgt pci list", &super::list::json(&made.machine()));
    [devices, listing::json_fields("tgt doctor", &report.json())].concat()
}
