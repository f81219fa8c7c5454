//! The `orthostep` command.

fn main() -> std::process::ExitCode {
    orthostep::cli::main()
}
