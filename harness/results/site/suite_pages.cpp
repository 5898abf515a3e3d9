#include <algorithm>
#include <array>
#include <tuple>

#include "base/statistics.hpp"
#include "results/record/digest.hpp"
#include "results/record/draft.hpp"
#include "results/site/pages.hpp"
#include "task/catalog.hpp"

namespace nearlight::records {
namespace {

constexpr std::size_t kMostFurthest = 10;
constexpr double kFarShare = 0.5;

struct SuiteEntry {
  const harness::Task* task = nullptr;
  const Standing* standing = nullptr;  ///< null if the device has no run under its name

  [[nodiscard]] const Nearness* nearness() const {
    return standing != nullptr && standing->nearness ? &*standing->nearness : nullptr;
  }
  [[nodiscard]] std::string name() const { return harness::short_name(*task); }
  [[nodiscard]] std::string anchor() const { return "task-" + name(); }
};
using SuiteEntries = std::vector<SuiteEntry>;
using Families = std::map<std::string, SuiteEntries>;

struct SuiteDevice {
  std::string name{};  ///< empty if the store has no run of the suite
  std::string address{};
  SuiteEntries accurate{};
  SuiteEntries fast{};
};

// Those with a figure, the furthest from its bound first, and then the others by name.
SuiteEntries entries_of(std::span<const harness::Task> tasks, const DeviceStandings& standings, bool fast) {
  SuiteEntries entries;
  for (const harness::Task& task : tasks) {
    if (fast && !task.fast_limit) continue;
    const auto found = standings.find(title_in_mode(task, fast));
    entries.push_back({&task, found == standings.end() ? nullptr : &found->second});
  }
  std::ranges::sort(entries, {}, [](const SuiteEntry& entry) {
    const Nearness* nearness = entry.nearness();
    return std::tuple(nearness == nullptr, nearness == nullptr ? 0 : nearness->share,
                      std::string_view(entry.task->name));
  });
  return entries;
}

std::span<const SuiteEntry> with_figures(const SuiteEntries& entries) {
  return {entries.begin(), std::ranges::find(entries, nullptr, &SuiteEntry::nearness)};
}

std::span<const SuiteEntry> far_from_bound(const SuiteEntries& entries) {
  const auto measured = with_figures(entries);
  return {measured.begin(), std::ranges::find_if(measured, [](const SuiteEntry& entry) {
            return entry.nearness()->share >= kFarShare;
          })};
}

// The one with the most figures comes first, and is the suite's front page.
std::vector<SuiteDevice> devices_in(const Standings& standings) {
  std::vector<SuiteDevice> devices;
  const auto add = [&](const std::string& name, const DeviceStandings& own) {
    devices.push_back({name, "suite/" + slug(name) + "-" + abbreviated(digest_of_bytes(name), 8) + ".html",
                       entries_of(standings.tasks(), own, false), entries_of(standings.tasks(), own, true)});
  };
  for (const auto& [name, own] : standings.by_device()) add(name, own);
  if (devices.empty()) add("", {});
  const auto most = std::ranges::max_element(
      devices, {}, [](const SuiteDevice& device) { return with_figures(device.accurate).size(); });
  std::rotate(devices.begin(), most, most + 1);
  devices.front().address = kSuiteAddress;
  return devices;
}

std::string share_in_percent(double share) { return share < 0.0005 ? "<0.1%" : fixed(100 * share, 1, "%"); }

std::string count_with_figures(const SuiteEntries& entries) {
  return std::to_string(with_figures(entries).size()) + " of " + std::to_string(entries.size());
}

Html suite_row(const SuiteEntry& entry, bool is_anchor) {
  const Nearness& nearness = *entry.nearness();
  const Run& run = *entry.standing->run;
  std::string doubts = run.is_disturbed ? " · disturbed" : "";
  if (!run.reproducible) doubts += std::string(" · ") + run.evidence();
  if (nearness.of_baseline) doubts += " · slower than the baseline, whose figure this is";
  const Html furthest =
      nearness.furthest_case.empty()
          ? html(R"(<span class="quiet">the only one</span>)", {})
          : html("{}<small>{}</small>", {share_in_percent(nearness.least_share), nearness.furthest_case});
  return html(R"(<tr{}><td>{}<small class="wide">{}</small></td>
<td class="number share">{}<b>{}</b></td><td class="wide">{}</td>
<td>{}<small>{}{}</small></td></tr>
)",
              {is_anchor ? html(R"( id="{}")", {entry.anchor()}) : Html(),
               link("../" + address_of(*entry.standing->group), entry.name()), entry.task->description,
               meter(nearness.share), share_in_percent(nearness.share), furthest,
               link("../" + address_of(run), run.solution), latency_cell(run), doubts});
}

Html suite_table(std::span<const SuiteEntry> entries, bool has_anchors) {
  if (entries.empty()) return {};
  Html rows;
  for (const SuiteEntry& entry : entries) rows += suite_row(entry, has_anchors);
  const Html header = html(R"(<th>task</th><th class="number">of bound</th>
<th class="wide">its furthest case</th><th>fastest run</th>)",
                           {});
  return html(R"(<div class="standings">{}</div>)", {table(header, rows)});
}

const char* words_for_shortfall(const Standing* standing) {
  constexpr std::array kWords{"Recorded only under another contract", "No run of all its cases",
                              "Its runs of all cases failed or were revoked",
                              "Passed, but has no time or no bound"};
  return standing == nullptr ? "No record" : kWords.at(static_cast<std::size_t>(standing->shortfall));
}

// A line for each reason, so that a task without a figure takes the room of its name.
Html tasks_without_figures(const SuiteEntries& entries) {
  std::map<std::pair<bool, std::string>, Html> names;
  for (const SuiteEntry& entry : std::span(entries).subspan(with_figures(entries).size())) {
    const Standing* standing = entry.standing;
    names[{standing == nullptr, words_for_shortfall(standing)}] +=
        html(R"( <span title="{}">{}</span>)",
             {entry.task->description,
              standing == nullptr ? entry.name() : link("../" + address_of(*standing->group), entry.name())});
  }
  Html lines;
  for (const auto& [reason, list] : names)
    lines += html("<p class=\"without\"><b>{}:</b>{}</p>\n", {reason.second, list});
  return lines;
}

Html map_column(const SuiteEntry& entry) {
  const Nearness* nearness = entry.nearness();
  if (nearness == nullptr)
    return html(R"(<span title="{}. {}"></span>)", {entry.name(), words_for_shortfall(entry.standing)});
  return html(R"(<a href="#{}" title="{}: {}"><i style="height:{}"></i></a>)",
              {entry.anchor(), entry.name(), share_in_percent(nearness->share),
               fixed(100 * std::min(nearness->share, 1.0), 1, "%")});
}

Html suite_map(const Families& families) {
  Html rows;
  for (const auto& [family, entries] : families) {
    Html columns;
    for (const SuiteEntry& entry : entries) columns += map_column(entry);
    rows += html("<div><p>{}<small>{}</small></p><div class=\"columns\">{}</div></div>\n",
                 {link("#" + slug(family), family), count_with_figures(entries), columns});
  }
  return card("Map",
              html(R"(<p class="keys"><span><i class="own"></i>share of the bound reached</span>
<span><i class="room"></i>room left</span><span><i class="unknown"></i>no figure</span></p>
<div class="map">{}</div>)",
                   {rows}),
              "Each column is a task.");
}

Html suite_tiles(const SuiteEntries& entries) {
  const auto measured = with_figures(entries);
  std::vector<double> shares;
  for (const SuiteEntry& entry : measured) shares.push_back(entry.nearness()->share);
  const auto others = std::ranges::count_if(entries, [](const SuiteEntry& entry) {
    return entry.standing != nullptr && entry.nearness() == nullptr;
  });
  return html(R"(<div class="tiles three">{}{}{}</div>)",
              {tile("With a figure", std::to_string(measured.size()), "of " + counted(entries.size(), "task"),
                    others > 0 ? std::to_string(others) + " more with runs that do not count"
                               : "from passed runs of all their cases"),
               tile("Their median", share_in_percent(median(shares)), "", "of the bound"),
               tile("Under half", std::to_string(far_from_bound(entries).size()),
                    "of " + std::to_string(measured.size()), "the most room to win")});
}

Html device_chips(const SuiteDevice& device, const std::vector<SuiteDevice>& devices) {
  if (device.name.empty()) return {};
  Html chips;
  for (const SuiteDevice& one : devices) {
    chips += &one == &device ? html(R"(<b class="chip" aria-current="page">{}</b>)", {one.name})
                             : html(R"(<a class="chip" href="../{}">{}</a>)", {one.address, one.name});
  }
  return html(R"(<p class="chips">{}</p>)", {chips});
}

Html suite_overview(const SuiteDevice& device, const Families& families) {
  if (with_figures(device.accurate).empty()) {
    return card("No figures yet", html(R"(<p>No task has a run that counts {}{}.
<code>nearlight bench TASK --coverage full --record DIR/</code> records all the cases of one.</p>)",
                                       {device.name.empty() ? "in this store" : "on this device",
                                        with_figures(device.fast).empty() ? "" : ", except in a fast mode"}));
  }
  // A single family's own table says it all.
  if (families.size() == 1) return {};
  Html overview = suite_tiles(device.accurate);
  overview += suite_map(families);
  if (const auto far = far_from_bound(device.accurate); !far.empty()) {
    overview +=
        card("Furthest from the bound", suite_table(far.first(std::min(far.size(), kMostFurthest)), false),
             "Not all of this room can be won: the bound leaves out launches, and steps that wait for each "
             "other.");
  }
  return overview;
}

Html suite_page(const SuiteDevice& device, const std::vector<SuiteDevice>& devices) {
  Families families;
  for (const SuiteEntry& entry : device.accurate) families[entry.task->family].push_back(entry);
  Html body =
      html(R"(<header><h1>The suite</h1><p class="lead">How near each task's fastest recorded solution or peer
comes to its bound: the least time that the device's bandwidth and arithmetic allow.</p>{}</header>
{})",
           {device_chips(device, devices), suite_overview(device, families)});
  for (const auto& [family, entries] : families) {
    body += card(family,
                 html("{}{}", {suite_table(with_figures(entries), true), tasks_without_figures(entries)}));
  }
  if (std::ranges::any_of(device.fast, [](const SuiteEntry& entry) { return entry.standing != nullptr; })) {
    body += card(
        "Fast modes",
        html("{}{}", {suite_table(with_figures(device.fast), false), tasks_without_figures(device.fast)}),
        "These pass a looser gate, so they count in nothing above.");
  }
  body +=
      html(R"(<p class="remark">A task's figure is the bound over the time, as the geometric mean of its timed
cases. A small or serial case cannot reach its bound. The ceilings are measured in each run, so a figure can pass 100%.
A run counts if it passed all the task's cases and was not revoked. It is of another contract if its record does not show
the task's present code, cases, input regimes, gates, bytes and flops.</p>
)",
           {});
  return page(device.name.empty() ? "The suite" : "The suite on " + device.name, "../index.html",
              html("<span>The suite</span>", {}), body);
}

}  // namespace

SuitePages suite_pages(const Standings& standings) {
  if (standings.tasks().empty()) return {};
  const std::vector<SuiteDevice> devices = devices_in(standings);
  SuitePages made;
  for (const SuiteDevice& device : devices) made.by_address[device.address] = suite_page(device, devices);
  const SuiteDevice& front = devices.front();
  const std::string tasks = counted(front.accurate.size(), "installed task");
  const std::size_t measured = with_figures(front.accurate).size();
  made.pointer = html(
      R"(<p class="card">{} shows how far each task is from its bound. <span class="quiet">{}</span></p>)",
      {link(kSuiteAddress, html("<b>The suite</b>", {})),
       measured == 0
           ? "It has no figure yet for its " + tasks + "."
           : "It has a figure for " + std::to_string(measured) + " of " + tasks + " on " + front.name + "."});
  return made;
}

}  // namespace nearlight::records
