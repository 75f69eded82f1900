// In the benchmark `paced`, glibc's allocator takes 5% more CPU and 9 MiB more. jemalloc takes 11 MiB
// less, but fixes the page size when it is built, so one arm64 image would not run on every kernel.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    fleet_metrics::run()
}
