//! The `slotflow` binary.

fn main() -> std::process::ExitCode {
    slotflow::Plugins::default().main()
}
