//! The lines of a program's listing. Each states one fact, so that an addition removes none.

use clap::{Arg, ArgAction, Command};
use serde_json::Value;

/// Every subcommand, flag and argument of `command`, hidden or not.
pub fn command_line(mut command: Command) -> Vec<String> {
    command.build();
    walk(command.get_name(), &command)
}

fn walk(path: &str, command: &Command) -> Vec<String> {
    let mut lines = vec![path.to_owned()];
    // Beneath `help`, clap repeats the other subcommands.
    if command.get_name() == "help" {
        return lines;
    }
    lines.extend(command.get_all_aliases().map(|alias| format!("{path}: also {alias}")));
    lines.extend(command.get_arguments().flat_map(|arg| facts(path, arg)));
    for subcommand in command.get_subcommands() {
        lines.extend(walk(&format!("{path} {}", subcommand.get_name()), subcommand));
    }
    lines
}

fn facts(path: &str, arg: &Arg) -> Vec<String> {
    let longs = arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
    let shorts = arg.get_short().into_iter().chain(arg.get_all_short_aliases().unwrap_or_default());
    let mut spellings = (longs.map(|long| format!("--{long}")))
        .chain(shorts.map(|short| format!("-{short}")))
        .chain(arg.get_index().map(|index| format!("<{index}>")));
    let name = spellings.next().expect("an argument has a name or a place");

    let arity = arg.get_num_args().expect("the command is built");
    let mut facts = vec![format!("takes {arity}")];
    facts.extend(spellings.map(|spelling| format!("also {spelling}")));
    if arg.is_required_set() {
        facts.push("required".into());
    }
    if matches!(arg.get_action(), ArgAction::Append | ArgAction::Count) {
        facts.push("repeatable".into());
    }
    if arity.takes_values() {
        facts.extend(arg.get_value_delimiter().map(|mark| format!("list joined by {mark}")));
        for value in arg.get_possible_values() {
            facts.extend(value.get_name_and_aliases().map(|value| format!("value {value}")));
        }
        let defaults = arg.get_default_values().iter();
        facts.extend(defaults.map(|value| format!("default {}", value.display())));
    }
    facts.iter().map(|fact| format!("{path} {name}: {fact}")).collect()
}

/// The path of every field in `output`, which `command` prints.
pub fn json_fields(command: &str, output: &Value) -> Vec<String> {
    fields(&format!("{command} prints "), output)
}

fn fields(path: &str, value: &Value) -> Vec<String> {
    let beneath: Vec<_> = match value {
        Value::Object(all) => all.iter().map(|(key, it)| (format!("{path}.{key}"), it)).collect(),
        Value::Array(all) => all.iter().map(|it| (format!("{path}[]"), it)).collect(),
        _ => Vec::new(),
    };
    if beneath.is_empty() {
        return vec![format!("{path}{}", if value.is_array() { "[]" } else { "" })];
    }
    beneath.iter().flat_map(|(path, value)| fields(path, value)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn hidden_spellings_values_and_defaults_are_listed_under_their_subcommand() {
        let flag = Arg::new("f").long("fast").short('f').alias("quick").hide(true);
        let run = Command::new("run").alias("go").disable_help_flag(true);
        let run = run.arg(flag.value_parser(["a", "b"]).default_value("b")).arg(Arg::new("file"));
        let lines = command_line(Command::new("p").subcommand(run));
        assert_eq!(
            Vec::from_iter(lines.iter().filter_map(|line| line.strip_prefix("p run"))),
            [
                "",
                ": also go",
                " --fast: takes 1",
                " --fast: also --quick",
                " --fast: also -f",
                " --fast: value a",
                " --fast: value b",
                " --fast: default b",
                " <1>: takes 1",
            ]
        );
    }

    #[test]
    fn fields_are_found_within_arrays_and_objects() {
        let lines = json_fields("p", &json!({"a": [{"b": {"c": null}}], "d": [], "e": [1]}));
        assert_eq!(lines, ["p prints .a[].b.c", "p prints .d[]", "p prints .e[]"]);
    }
}
