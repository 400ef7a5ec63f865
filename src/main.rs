fn main() -> std::process::ExitCode {
    coracle::main()
}
