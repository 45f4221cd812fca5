//! Names a process from its command line, keeping the script and dropping every other argument.

use std::{fs, io::Read};

use crate::model::{Pid, event::Program};

/// Options of Python's that take the next argument as their value.
const OPTIONS_WITH_VALUES: [&str; 3] = ["-W", "-X", "--check-hash-based-pycs"];

pub fn name(comm: &[u8]) -> String {
    let name = comm.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(name).into_owned()
}

/// `command_line` is the start of the arguments, each ended by a zero.
pub fn describe(name: String, command_line: &[u8]) -> Program {
    let whole =
        command_line.split_inclusive(|&byte| byte == 0).filter_map(|argument| argument.strip_suffix(&[0]));
    let arguments: Vec<_> = whole.map(String::from_utf8_lossy).collect();
    Program { name, script: script(&arguments) }
}

pub fn read_name(pid: Pid) -> Option<String> {
    Some(name(fs::read(format!("/proc/{pid}/comm")).ok()?.trim_ascii_end()))
}

pub fn read(pid: Pid) -> Option<Program> {
    let mut command_line = Vec::new();
    fs::File::open(format!("/proc/{pid}/cmdline")).ok()?.take(4096).read_to_end(&mut command_line).ok()?;
    Some(describe(read_name(pid)?, &command_line))
}

fn script(arguments: &[impl AsRef<str>]) -> Option<String> {
    let base_name = |path: &str| path.rsplit('/').next().map(str::to_owned);
    let mut arguments = arguments.iter().map(AsRef::as_ref);
    if !base_name(arguments.next()?)?.starts_with("python") {
        return None;
    }
    while let Some(argument) = arguments.next() {
        if OPTIONS_WITH_VALUES.contains(&argument) {
            arguments.next();
        } else if !argument.starts_with('-') {
            return base_name(argument);
        } else if !argument.starts_with("--") {
            // Short options run together, and one that takes a value ends the run.
            match argument.find(['c', 'm', 'W', 'X']).map(|at| argument[at..].split_at(1)) {
                Some(("m", "")) => return arguments.next().map(str::to_owned),
                Some(("m", module)) => return Some(module.to_owned()),
                Some(("c", _)) => return None,
                Some((_, "")) => drop(arguments.next()),
                None if argument == "-" => return None,
                _ => {}
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn only_the_script_or_module_is_kept() {
        for (command, expected) in [
            ("/usr/bin/python3 -u /home/a/train.py --token secret", Some("train.py")),
            ("python -X importtime -W ignore train.py", Some("train.py")),
            ("python3.12 -um torch.distributed.run x", Some("torch.distributed.run")),
            ("python -mpip install", Some("pip")),
            ("python -uc secret", None),
            ("python - secret", None),
            ("curl secret", None),
        ] {
            assert_eq!(script(&command.split(' ').collect::<Vec<_>>()).as_deref(), expected, "{command}");
        }
    }

    #[test]
    fn an_argument_that_was_cut_short_is_dropped() {
        assert_eq!(describe("python".into(), b"python\0/a/long/pa").script, None);
    }

    #[test]
    fn fuzz_command_lines() {
        fuzz::run(2000, |dice| {
            let start = dice.pick(&["python3\0-u\0/a/train.py", "python\0-X\0dev\0-um\0torch.run"]);
            let arguments = dice.garble("--token\0secret\0", &["\0-m\0", "\0-c", "/", "python"]);
            let script = describe(String::new(), &[start.as_bytes(), b"\0", &arguments].concat()).script;
            assert!(matches!(script.as_deref(), Some("train.py" | "torch.run")), "{script:?}");
            let garbled = dice.garble(format!("{start}\0"), &["\0", "-", "m", "-W", "--", "é"]);
            describe(String::new(), &garbled).script.is_some()
        });
    }
}
