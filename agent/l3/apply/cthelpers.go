package apply

import (
	"context"
	"errors"
	"fmt"
	"os/exec"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/iptables"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

// helperFacts finds the router's conntrack helpers that the kernel lacks. The API takes such names, and one rule that is
// refused would keep all the router's others from being written.
func (r *Router) helperFacts(ctx context.Context, want *model.Router, facts *plan.Facts) error {
	facts.MissingHelpers = map[plan.HelperUse]bool{}
	for _, helper := range want.Services.Helpers {
		for _, family := range r.node.Families {
			use := plan.HelperUse{HelperModule: helper.HelperModule, Family: family}
			// One that is missing is tried again at each check, since its module may have been installed.
			if _, found := r.node.helpers.Load(use); found || helper.Check() != nil || facts.MissingHelpers[use] {
				continue
			}
			script := fmt.Sprintf("*raw\n-A PREROUTING %s\nCOMMIT\n", plan.HelperRule(use.HelperModule, 1))
			err := netns.DoInScratch(func() error { return iptables.Restore(ctx, netns.Current, family, script) })
			switch exit, ran := errors.AsType[*exec.ExitError](err); {
			case err == nil:
				r.node.helpers.Store(use, true)
			case ran && exit.Exited():
				facts.MissingHelpers[use] = true
			default:
				return fmt.Errorf("try the conntrack helper %s: %w", helper.Name, err)
			}
		}
	}
	return nil
}
