//! Runs the target that `FUZZ_TARGET` names. `FUZZ_SEEDS` names a folder that gets its seeds first.
//! With no target, it lists their names.

#![no_main]

use std::sync::OnceLock;

use coracle::fuzz::{TARGETS, Target};

static CHOSEN: OnceLock<&Target> = OnceLock::new();

fn choose() -> &'static Target {
    let Ok(name) = std::env::var("FUZZ_TARGET") else {
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        std::process::exit(0);
    };
    let target = TARGETS.iter().find(|target| target.name == name).expect("FUZZ_TARGET names no target");
    if let Ok(folder) = std::env::var("FUZZ_SEEDS") {
        for (number, seed) in (target.seeds)().iter().enumerate() {
            std::fs::write(format!("{folder}/seed-{number}"), seed).expect("FUZZ_SEEDS names no writable folder");
        }
    }
    target
}

libfuzzer_sys::fuzz_target!(init: CHOSEN.get_or_init(choose), |input: &[u8]| (CHOSEN.wait().run)(input));
