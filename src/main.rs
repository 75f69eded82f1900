// In the benchmark `paced`, glibc's allocator takes 5% more CPU and 9 MiB more. docs/performance.md
// says why this is not jemalloc.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    fleet_metrics::run()
}
