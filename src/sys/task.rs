//! The agent's one executor. Tasks share a thread, so they share state with `Rc` and `RefCell`.

use std::pin::Pin;
use std::task::Poll;

use smol::LocalExecutor;

/// A boxed future. Boxing before spawning keeps one copy of the task machinery in the binary.
pub type Boxed<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// Dropping it cancels the task; `detach` lets it run on.
pub type Task = smol::Task<()>;

thread_local! {
    static EXECUTOR: LocalExecutor<'static> = const { LocalExecutor::new() };
}

pub fn spawn(work: impl Future<Output = ()> + 'static) -> Task {
    spawn_boxed(Box::pin(work))
}

fn spawn_boxed(work: Boxed<'static, ()>) -> Task {
    EXECUTOR.with(|executor| executor.spawn(work))
}

/// Runs `main` and every task spawned on this thread, until `main` ends.
pub fn block_on<T>(main: impl Future<Output = T>) -> T {
    // `smol::block_on` would have the reactor's thread spin through ten timed sleeps after every event.
    EXECUTOR.with(|executor| smol::future::block_on(executor.run(main)))
}

/// Runs a few futures side by side, and gives their outputs in the same order.
pub async fn join_all<T>(mut work: Vec<Boxed<'_, T>>) -> Vec<T> {
    let mut outputs: Vec<Option<T>> = work.iter().map(|_| None).collect();
    std::future::poll_fn(|context| {
        for (future, output) in work.iter_mut().zip(&mut outputs).filter(|(_, output)| output.is_none()) {
            if let Poll::Ready(value) = future.as_mut().poll(context) {
                *output = Some(value);
            }
        }
        if outputs.iter().all(Option::is_some) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    outputs.into_iter().flatten().collect()
}
