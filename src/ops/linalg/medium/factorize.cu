#include "ops/linalg/medium/crew.cuh"

namespace nearlight::linalg::medium {
namespace {

void factorize_cores(const Stages& stages) {
  const Schedule& schedule = stages.schedule;
  const Memory& memory = stages.call.memory;
  const Job job = core_job(stages.job);
  void* const vectors = has_vectors(job.method) ? memory.areas : nullptr;
  const FactorizationOperands operands{memory.areas,       vectors, vectors, memory.areas,
                                       memory.core_status, false};
  const Context context{stages.stream, memory.for_cores, schedule.cores_workspace_bytes};
  if (schedule.equal_cores.count > 0)
    small::factorize(job, schedule.equal_cores, operands, stages.device, context);
  if (!schedule.core_groups.empty())
    small::factorize(job, schedule.core_groups, schedule.core_table, operands, stages.device, context);
  factorize(job, schedule.large_cores, operands, stages.device, context);
}

void factorize_wave(Job job, const Schedule& schedule, const FactorizationOperands& operands,
                    const DeviceProperties& device, const Context& context) {
  const Memory memory = lay_out(schedule, context.workspace);
  const Call call{job.method, schedule.equal, schedule.area_elements, schedule.table, operands, memory};
  const Stages stages{job, schedule, device, context.stream, call};
  check_cuda(cudaMemsetAsync(memory.progress, 0, sizeof(Progress) * schedule.equal.count,
                             static_cast<cudaStream_t>(context.stream.handle)),
             "linalg::factorize");
  if (is_hermitian(job.method)) {
    reduce(stages);
    merge(stages);
  } else {
    reflect(stages);
    reflect_held(stages);
    rotate(stages);
    factorize_cores(stages);
  }
  expand_held(stages);
  if (has_vectors(job.method)) expand(stages);
  store(stages);
}

}  // namespace

void factorize(Job job, const Waves& waves, const FactorizationOperands& operands,
               const DeviceProperties& device, const Context& context) {
  for (const Schedule& wave : waves) factorize_wave(job, wave, operands, device, context);
}

}  // namespace nearlight::linalg::medium
