//! Man pages and shell completions, from a program's own command line.

use std::path::Path;
use std::{fs, io};

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

/// The script that completes `A` in `shell`.
pub fn completions<A: CommandFactory>(shell: Shell) -> String {
    let (mut command, mut script) = (A::command(), Vec::new());
    let name = command.get_name().to_owned();
    clap_complete::generate(shell, &mut command, name, &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

/// Writes the files `bash`, `zsh` and `fish` in `dir`, and a man page for each command in `dir/man`.
pub(crate) fn files<A: CommandFactory>(dir: &Path) -> io::Result<()> {
    fs::create_dir_all(dir.join("man"))?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        fs::write(dir.join(shell.to_string()), completions::<A>(shell))?;
    }
    let mut command = A::command().disable_help_subcommand(true);
    command.build();
    man_pages(&command, &dir.join("man"))
}

fn man_pages(command: &Command, dir: &Path) -> io::Result<()> {
    let source = concat!("Millrace ", env!("CARGO_PKG_VERSION"));
    let (man, mut roff) = (Man::new(command.clone()).source(source), Vec::new());
    man.render(&mut roff)?;
    // Examples must not be hyphenated or stretched, and deserve a better heading.
    let roff = String::from_utf8_lossy(&roff)
        .replacen(".SH NAME\n", ".nh\n.ad l\n.SH NAME\n", 1)
        .replacen(".SH EXTRA\n", ".SH NOTES\n", 1);
    let see_also = ".SH \"SEE ALSO\"\nThe manual, which starts at share/doc/millrace/README.md \
                    under /usr or /usr/local.\n";
    fs::write(dir.join(man.get_filename()), roff + see_also)?;
    command.get_subcommands().try_for_each(|subcommand| man_pages(subcommand, dir))
}
