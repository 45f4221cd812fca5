//! Runs seeded cases of untrusted input, each under a cap on its time and its memory.
//!
//! `FUZZ_SEED` is the seed of the first case, and the others count up from it. With `FUZZ_SECONDS`
//! each test runs for that much CPU time, in place of its usual few cases.

mod dice;
mod heap;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use rustix::time::{ClockId, clock_gettime};

pub use dice::Dice;

/// CPU time, which a busy machine does not add to. Ordinary cases take milliseconds.
const MAX_CPU_SECONDS: f64 = 3.0;
const MAX_HEAP_BYTES: isize = 32 << 20;
/// A case that never ends cannot be measured, and is left behind.
const PATIENCE: Duration = Duration::from_secs(120);

/// `case` says whether its input was accepted. Some must be, or only the first check is tested.
pub fn run(usual_cases: u64, case: impl Fn(&mut Dice) -> bool + Send + 'static) {
    let first_seed = setting("FUZZ_SEED").unwrap_or(0);
    let seconds = setting("FUZZ_SECONDS");
    let is_wanted = move |seed: &u64| {
        seed - first_seed < usual_cases || seconds.is_some_and(|seconds| cpu_seconds() < seconds as f64)
    };
    let (cases, accepted) = supervise(first_seed, is_wanted, case);
    println!("{}: {cases} cases, {accepted} accepted", std::thread::current().name().unwrap_or_default());
    assert!(accepted > cases / 10, "too few cases get past the first check");
}

/// One input that was built to cost much, under the same caps.
pub fn capped(case: impl Fn() + Send + 'static) {
    supervise(0, |&seed| seed == 0, move |_| (case(), true).1);
}

/// Returns how many cases there were, and how many were accepted.
fn supervise(
    first_seed: u64,
    is_wanted: impl Fn(&u64) -> bool + Send + 'static,
    case: impl Fn(&mut Dice) -> bool + Send + 'static,
) -> (u64, u64) {
    let (sender, outcomes) = mpsc::channel();
    std::thread::spawn(move || {
        let measured = |seed| measure(|| case(&mut Dice::new(seed)));
        let _ = (first_seed..).take_while(is_wanted).try_for_each(|seed| sender.send(measured(seed)));
    });
    let (mut cases, mut accepted) = (0, 0);
    let fault = loop {
        match outcomes.recv_timeout(PATIENCE) {
            Ok(Ok(is_accepted)) => (cases, accepted) = (cases + 1, accepted + u64::from(is_accepted)),
            Ok(Err(fault)) => break fault,
            Err(RecvTimeoutError::Timeout) => break "hangs".to_owned(),
            Err(RecvTimeoutError::Disconnected) => return (cases, accepted),
        }
    };
    panic!("the case with FUZZ_SEED={} {fault}", first_seed + cases);
}

fn measure(case: impl FnOnce() -> bool) -> Result<bool, String> {
    let began_seconds = cpu_seconds();
    let (outcome, heap_bytes) = heap::peak_of(|| catch_unwind(AssertUnwindSafe(case)));
    match (outcome, cpu_seconds() - began_seconds) {
        (Err(_), _) => Err("panics".to_owned()),
        (_, seconds) if seconds > MAX_CPU_SECONDS => Err(format!("takes {seconds:.1} s")),
        _ if heap_bytes > MAX_HEAP_BYTES => Err(format!("takes {} MiB", heap_bytes >> 20)),
        (Ok(is_accepted), _) => Ok(is_accepted),
    }
}

fn cpu_seconds() -> f64 {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap().as_secs_f64()
}

fn setting(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} is {value:?}; give a whole number")))
}

#[test]
#[should_panic(expected = "FUZZ_SEED=0 takes 33 MiB")]
fn a_case_past_the_cap_on_memory_fails() {
    capped(|| drop(std::hint::black_box(vec![0_u8; 33 << 20])));
}
