fn main() -> std::process::ExitCode {
    fleet_metrics::run()
}
